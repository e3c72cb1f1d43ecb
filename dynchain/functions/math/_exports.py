from dynchain.functions.math._arithmetic import absolute, add
from dynchain.functions.math._elementary import exp, log, rsqrt, sqrt, square
from dynchain.functions.math._matmul import matmul
from dynchain.functions.math._reduction import average, max, mean, min, sum

__all__ = ["absolute", "add", "average", "exp", "log", "matmul", "max", "mean", "min", "rsqrt", "sqrt", "square", "sum"]
