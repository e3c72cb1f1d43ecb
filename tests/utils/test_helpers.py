import os

import numpy as np
import pytest

from dynchain import utils
from dynchain.configuration import using_config


def test_force_array_and_force_type():
    array = utils.force_array(np.float32(2))
    assert (type(array), array.shape, array.dtype) == (np.ndarray, (), np.float32)
    assert utils.force_array(array) is array
    assert utils.force_array(array, "d").dtype == utils.force_type(np.dtype("d"), 1).dtype == np.float64


def test_sum_to():
    x = np.arange(24.0).reshape(2, 3, 4)
    np.testing.assert_array_equal(utils.sum_to(x, (3, 1)), x.sum((0, 2))[:, None])
    assert utils.sum_to(np.ones((4096, 2), np.float16), (2,)).tolist() == [4096, 4096]
    assert isinstance(utils.sum_to(x, ()), np.ndarray)
    with pytest.raises(utils.type_check.InvalidType, match="sum_to"):
        utils.sum_to(x, (4, 3))


def test_tempdir_is_removed():
    with utils.tempdir(prefix="abc") as path:
        assert os.path.isdir(path)
    assert not os.path.exists(path)


def test_warnings():
    with pytest.warns(FutureWarning, match="thing"):
        utils.experimental("thing")
    with using_config("warn_nondeterministic", True), pytest.warns(UserWarning, match="thing"):
        utils.nondeterministic("thing")


def test_parse_kwargs():
    def mine(**kwargs):
        return utils.argument.parse_kwargs(kwargs, ("a", 0), ("b", 3), old="old is gone")

    assert mine(a=1) == (1, 3)
    with pytest.raises(ValueError, match="old is gone"):
        mine(old=1)
    with pytest.raises(TypeError, match=r"mine\(\).*'z'"):
        mine(z=1)
