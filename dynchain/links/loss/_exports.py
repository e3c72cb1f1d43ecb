from dynchain.links.loss._negative_sampling import NegativeSampling

__all__ = [
    "NegativeSampling",
]
