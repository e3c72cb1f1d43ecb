"""Links of the rnn family. `_exports` lists the public ones."""
