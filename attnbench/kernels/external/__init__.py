"""Users' own kernels: Python functions, C libraries, CUDA files and installed packages."""
