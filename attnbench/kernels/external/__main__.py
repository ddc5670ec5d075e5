"""Print the folder that holds attnbench.h, for a compiler's -I."""

from pathlib import Path

print(Path(__file__).parent)
