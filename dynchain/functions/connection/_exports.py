from dynchain.functions.connection._linear import linear

__all__ = ["linear"]
