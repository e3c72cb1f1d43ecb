"""Running programs that were written for Chainer, unchanged."""

from dynchain.compat._alias import install
from dynchain.compat._script import run_script

__all__ = ["install", "run_script"]
