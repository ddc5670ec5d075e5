import tracemalloc
from contextlib import contextmanager


@contextmanager
def allocates_under(limit):
    """Do any importing and compiling beforehand, or the peak depends on which tests have run, and on the cache."""
    tracemalloc.start()
    try:
        tracemalloc.reset_peak()  # it may have been tracing already
        before = tracemalloc.get_traced_memory()[0]
        yield
        peak = tracemalloc.get_traced_memory()[1] - before
    finally:
        tracemalloc.stop()
    assert peak < limit
