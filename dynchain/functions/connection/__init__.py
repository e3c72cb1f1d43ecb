"""Functions of the connection family. `_exports` lists the public ones."""
