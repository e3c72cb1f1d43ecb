"""Functions of the activation family. `_exports` lists the public ones."""
