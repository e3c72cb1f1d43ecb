from dynchain.links.connection._linear import Linear

__all__ = ["Linear"]
