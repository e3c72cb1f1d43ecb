"""Functions of the array family. `_exports` lists the public ones."""
