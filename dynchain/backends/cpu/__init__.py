"""The NumPy route of each operation."""

import numpy

# glibc hands freed memory back to the system beyond twice the largest block that it has seen freed, up to 32 MiB. Until
# it has seen a large one, every training step faults its activations' pages in anew. This block is never touched.
numpy.empty(31 << 20, numpy.uint8)
