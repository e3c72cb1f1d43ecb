"""Define-by-run autograd with Chainer's API, on NumPy, CuPy and cuDNN."""

from dynchain import _module_paths, backends, functions, initializers, links, optimizers, utils
from dynchain._runtime_info import print_runtime_info
from dynchain._version import __version__
from dynchain.backends._device import get_array_types, get_device, is_arrays_compatible, using_device
from dynchain.backends._seeding import seed
from dynchain.backends._tensor_core import should_use_cudnn_tensor_core
from dynchain.backends.cudnn import should_use_cudnn
from dynchain.compiler import compile
from dynchain.configuration import (
    config,
    force_backprop_mode,
    get_dtype,
    global_config,
    is_debug,
    no_backprop_mode,
    set_debug,
    using_config,
)
from dynchain.core._autocast import autocast
from dynchain.core._backprop import backward, grad
from dynchain.core._chain import Chain, ChainList
from dynchain.core._device_resident import DeviceResident
from dynchain.core._forward_mode import jvp
from dynchain.core._function import Function, FunctionAdapter
from dynchain.core._function_hook import FunctionHook
from dynchain.core._function_node import FunctionNode
from dynchain.core._link import Link
from dynchain.core._link_hook import LinkHook
from dynchain.core._parameter import Parameter
from dynchain.core._reporter import DictSummary, Reporter, Summary, get_current_reporter, report, report_scope
from dynchain.core._sequential import Sequential
from dynchain.core._serializer import AbstractSerializer, Deserializer, Serializer
from dynchain.core._variable import Variable, as_array, as_variable
from dynchain.initializers import Initializer
from dynchain.optimizers import GradientMethod, Optimizer, UpdateRule
from dynchain.utils._dtypes import mixed16

disable_experimental_feature_warning = False

_module_paths.install()
