from dynchain.functions.array._broadcast import broadcast, broadcast_to, sum_to
from dynchain.functions.array._get_item import get_item
from dynchain.functions.array._views import cast, reshape, transpose

__all__ = ["broadcast", "broadcast_to", "cast", "get_item", "reshape", "sum_to", "transpose"]
