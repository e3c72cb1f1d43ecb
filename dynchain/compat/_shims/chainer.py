"""Found by a worker process that imports `chainer` before dynchain: it installs the alias and steps aside."""

import importlib
import sys

del sys.modules[__name__]
importlib.import_module("dynchain.compat").install()
importlib.import_module(__name__)
