from dynchain.functions.normalization._batch import batch_normalization, fixed_batch_normalization
from dynchain.functions.normalization._per_sample import (
    group_normalization,
    instance_normalization,
    layer_normalization,
    rms_normalization,
)

__all__ = [
    "batch_normalization",
    "fixed_batch_normalization",
    "group_normalization",
    "instance_normalization",
    "layer_normalization",
    "rms_normalization",
]
