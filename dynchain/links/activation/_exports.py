from dynchain.links.activation._linear_variants import Maxout, SimplifiedDropconnect
from dynchain.links.activation._parametric import PReLU, Swish

__all__ = ["Maxout", "PReLU", "SimplifiedDropconnect", "Swish"]
