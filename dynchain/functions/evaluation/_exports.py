from dynchain.functions.evaluation._accuracy import accuracy

__all__ = ["accuracy"]
