"""Arrays in, arrays out: devices, NumPy routines, generated kernels and cuDNN."""
