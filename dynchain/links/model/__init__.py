"""Links of the model family. `_exports` lists the public ones."""
