"""Links of the loss family. `_exports` lists the public ones."""
