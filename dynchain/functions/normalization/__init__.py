"""Functions of the normalization family. `_exports` lists the public ones."""
