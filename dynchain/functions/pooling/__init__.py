"""Functions of the pooling family. `_exports` lists the public ones."""
