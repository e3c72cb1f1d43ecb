from dynchain.functions.loss._softmax_cross_entropy import dense_softmax_cross_entropy, softmax_cross_entropy

__all__ = ["dense_softmax_cross_entropy", "softmax_cross_entropy"]
