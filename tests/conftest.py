import os

# Idle OpenBLAS threads spin for a tenth of a second after each product, which starves tests that run side by side.
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "20")
