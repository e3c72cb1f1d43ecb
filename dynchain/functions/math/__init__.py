"""Functions of the math family. `_exports` lists the public ones."""
