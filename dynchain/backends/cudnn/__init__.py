"""cuDNN 9 on CuPy arrays. The package imports with no CuPy, cuDNN or GPU.

An operation asks `should_use_cudnn`, then its family's `*_declines`, which gives a reason or None, and only then calls
the functions that compute. Those take arrays of any strides on the current device, trust their shapes and dtypes to
agree, allocate their results, and queue their work on CuPy's current stream.
"""

from dynchain.backends.cudnn import libcudnn
from dynchain.backends.cudnn._activation import activation_backward, activation_declines, activation_forward
from dynchain.backends.cudnn._attention import attention_backward, attention_declines, attention_forward
from dynchain.backends.cudnn._availability import should_use_cudnn, unavailable_reason, version
from dynchain.backends.cudnn._batch_normalization import (
    batch_normalization_backward,
    batch_normalization_declines,
    batch_normalization_forward_inference,
    batch_normalization_forward_training,
)
from dynchain.backends.cudnn._composite import (
    cross_entropy_backward,
    cross_entropy_forward,
    dropout_backward,
    dropout_forward,
)
from dynchain.backends.cudnn._convolution import (
    convolution_backward_data,
    convolution_backward_filter,
    convolution_declines,
    convolution_forward,
    get_max_workspace_size,
    set_max_workspace_size,
)
from dynchain.backends.cudnn._dropout import DropoutStates, dropout_declines, get_cudnn_dropout_states
from dynchain.backends.cudnn._handle import get_handle
from dynchain.backends.cudnn._pooling import pooling_backward, pooling_declines, pooling_forward
from dynchain.backends.cudnn._rnn import (
    rnn_backward_data,
    rnn_backward_weights,
    rnn_declines,
    rnn_forward_inference,
    rnn_forward_training,
)
from dynchain.backends.cudnn._softmax import softmax_backward, softmax_declines, softmax_forward

__all__ = [
    "DropoutStates",
    "activation_backward",
    "activation_declines",
    "activation_forward",
    "attention_backward",
    "attention_declines",
    "attention_forward",
    "batch_normalization_backward",
    "batch_normalization_declines",
    "batch_normalization_forward_inference",
    "batch_normalization_forward_training",
    "convolution_backward_data",
    "convolution_backward_filter",
    "convolution_declines",
    "convolution_forward",
    "cross_entropy_backward",
    "cross_entropy_forward",
    "dropout_backward",
    "dropout_declines",
    "dropout_forward",
    "get_cudnn_dropout_states",
    "get_handle",
    "get_max_workspace_size",
    "libcudnn",
    "pooling_backward",
    "pooling_declines",
    "pooling_forward",
    "rnn_backward_data",
    "rnn_backward_weights",
    "rnn_declines",
    "rnn_forward_inference",
    "rnn_forward_training",
    "set_max_workspace_size",
    "should_use_cudnn",
    "softmax_backward",
    "softmax_declines",
    "softmax_forward",
    "unavailable_reason",
    "version",
]
