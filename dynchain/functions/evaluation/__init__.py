"""Functions of the evaluation family. `_exports` lists the public ones."""
