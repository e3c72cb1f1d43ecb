"""Tools for testing functions, links and extensions. pytest is optional."""

from dynchain.testing import attr
from dynchain.testing._assertions import assert_allclose, assert_warns
from dynchain.testing._patch import patch

__all__ = ["assert_allclose", "assert_warns", "attr", "patch"]
