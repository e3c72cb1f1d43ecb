"""Functions of the noise family. `_exports` lists the public ones."""
