"""Iterators that cut a dataset into minibatches."""

from dynchain.iterators._multiprocess import MultiprocessIterator
from dynchain.iterators._order_samplers import OrderSampler, ShuffleOrderSampler
from dynchain.iterators._prefetch import MultithreadIterator
from dynchain.iterators._serial import SerialIterator

__all__ = ["MultiprocessIterator", "MultithreadIterator", "OrderSampler", "SerialIterator", "ShuffleOrderSampler"]
