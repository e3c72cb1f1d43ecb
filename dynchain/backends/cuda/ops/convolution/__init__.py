"""Convolution by dynchain's own kernels."""
