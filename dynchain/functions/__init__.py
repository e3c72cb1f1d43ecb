"""Differentiable functions of Variables and arrays, usually imported as `F`."""

from dynchain.functions._operators import install as _install_operators
from dynchain.functions.activation._exports import *
from dynchain.functions.array._exports import *
from dynchain.functions.connection._exports import *
from dynchain.functions.evaluation._exports import *
from dynchain.functions.loss._exports import *
from dynchain.functions.math._exports import *
from dynchain.functions.noise._exports import *
from dynchain.functions.normalization._exports import *
from dynchain.functions.pooling._exports import *
from dynchain.functions.rnn._exports import *

_install_operators()
