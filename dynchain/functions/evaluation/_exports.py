from dynchain.functions.evaluation._accuracy import accuracy
from dynchain.functions.evaluation._scores import (
    binary_accuracy,
    classification_summary,
    f1_score,
    precision,
    r2_score,
    recall,
)

__all__ = ["accuracy", "binary_accuracy", "classification_summary", "f1_score", "precision", "r2_score", "recall"]
