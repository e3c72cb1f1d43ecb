from dynchain.functions.noise._dropout import dropout, dropout_2d
from dynchain.functions.noise._stochastic import gaussian, gumbel_softmax, simplified_dropconnect, zoneout

__all__ = ["dropout", "dropout_2d", "gaussian", "gumbel_softmax", "simplified_dropconnect", "zoneout"]
