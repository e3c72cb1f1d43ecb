"""Layers with parameters, usually imported as `L`."""

from dynchain.links.activation._exports import *
from dynchain.links.connection._exports import *
from dynchain.links.loss._exports import *
from dynchain.links.model._exports import *
from dynchain.links.normalization._exports import *
from dynchain.links.rnn._exports import *
