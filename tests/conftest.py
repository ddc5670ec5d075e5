import os

from hypothesis.internal.conjecture import providers

# Idle OpenBLAS threads spin for a tenth of a second after each product, which starves tests that run side by side.
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "20")

# Hypothesis also draws the numbers and strings that it finds in the modules imported so far. With that, the examples of
# a `derandomize=True` test change with the tests that ran before it, and with any edit to the package.
providers.is_local_module_file = lambda path: False
