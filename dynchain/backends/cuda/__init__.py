"""GPU support through CuPy."""
