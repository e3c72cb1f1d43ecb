from dynchain.functions.normalization._batch import batch_normalization, fixed_batch_normalization
from dynchain.functions.normalization._by_norm import local_response_normalization, normalize
from dynchain.functions.normalization._decorrelated import (
    decorrelated_batch_normalization,
    fixed_decorrelated_batch_normalization,
)
from dynchain.functions.normalization._per_sample import (
    group_normalization,
    instance_normalization,
    layer_normalization,
    rms_normalization,
)
from dynchain.functions.normalization._renormalization import batch_renormalization, fixed_batch_renormalization

__all__ = [
    "batch_normalization",
    "batch_renormalization",
    "decorrelated_batch_normalization",
    "fixed_batch_normalization",
    "fixed_batch_renormalization",
    "fixed_decorrelated_batch_normalization",
    "group_normalization",
    "instance_normalization",
    "layer_normalization",
    "local_response_normalization",
    "normalize",
    "rms_normalization",
]
