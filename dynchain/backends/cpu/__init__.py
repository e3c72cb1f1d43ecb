"""The NumPy route of each structured operation."""
