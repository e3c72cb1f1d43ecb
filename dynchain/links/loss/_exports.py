from dynchain.links.loss._black_out import BlackOut
from dynchain.links.loss._crf1d import CRF1d
from dynchain.links.loss._hierarchical_softmax import BinaryHierarchicalSoftmax
from dynchain.links.loss._negative_sampling import NegativeSampling

__all__ = [
    "BinaryHierarchicalSoftmax",
    "BlackOut",
    "CRF1d",
    "NegativeSampling",
]
