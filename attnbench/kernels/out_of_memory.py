"""The one place that knows how libraries say that memory ran out."""

import sys

from attnbench.errors import TooLargeError


def as_too_large(error: BaseException) -> TooLargeError | None:
    """The error as ours, if it is about memory. CuPy's is a MemoryError, and PyTorch's are not."""
    if isinstance(error, TooLargeError):
        return error
    if isinstance(error, MemoryError):
        return TooLargeError(str(error) or "it ran out of memory")
    if isinstance(error, getattr(sys.modules.get("torch"), "OutOfMemoryError", ())):
        return TooLargeError("PyTorch: " + ". ".join(str(error).split(". ")[:2]))  # the rest is advice
    if isinstance(error, RuntimeError) and (detail := str(error).partition("DefaultCPUAllocator: ")[2]):
        return TooLargeError(f"PyTorch: {detail.splitlines()[0]}")  # on a CPU it has no type of its own
    return None
