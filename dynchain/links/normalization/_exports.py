from dynchain.links.normalization._batch import BatchNormalization, BatchRenormalization, DecorrelatedBatchNormalization
from dynchain.links.normalization._per_sample import (
    GroupNormalization,
    InstanceNormalization,
    LayerNormalization,
    RMSNormalization,
)

__all__ = [
    "BatchNormalization",
    "BatchRenormalization",
    "DecorrelatedBatchNormalization",
    "GroupNormalization",
    "InstanceNormalization",
    "LayerNormalization",
    "RMSNormalization",
]
