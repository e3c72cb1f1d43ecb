from dynchain.functions.noise._dropout import dropout, dropout_2d

__all__ = ["dropout", "dropout_2d"]
