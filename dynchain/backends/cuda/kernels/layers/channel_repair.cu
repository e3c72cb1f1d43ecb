// cuDNN's float32 mean is off by several roundings, which shows in a channel whose offset dwarfs its spread.
// A block normalizes such a channel of the dense (outer, channels, inner) array again, in double. In any dtype, a channel
// whose squares overflow becomes NaN, where cuDNN gives beta, and so does its running variance, if there is one.
#include "block.cuh"

KERNEL repair(const T* x, const Acc<T>* gamma, const Acc<T>* beta, T* y, Acc<T>* means, Acc<T>* inv_stds, Acc<T>* running_var, Index outer, Index inner, double eps) {
    double centre = means[blockIdx.x], first = 0, second = 0;
    if (threadIdx.x == 0 && running_var && running_var[blockIdx.x] == INF) running_var[blockIdx.x] = NOT_A_NUMBER;
    if (inv_stds[blockIdx.x] == 0) centre = NOT_A_NUMBER;  // The squares have overflowed.
    else if (sizeof(T) != 4 || !(magnitude(centre) * inv_stds[blockIdx.x] > 512)) return;
    auto at = [&](Index cell) { return (cell / inner * gridDim.x + blockIdx.x) * inner + cell % inner; };
    for (Index cell = threadIdx.x; cell < outer * inner; cell += blockDim.x) {
        double distance = Acc<T>(x[at(cell)]) - centre;
        first += distance, second += distance * distance;
    }
    first = lanes_reduce(first, blockDim.x, Sum()) / (outer * inner);
    second = lanes_reduce(second, blockDim.x, Sum()) / (outer * inner);
    double mean = centre + first, inv_std = rsqrt(maximum(second - first * first, 0.0) + eps);
    for (Index cell = threadIdx.x; cell < outer * inner; cell += blockDim.x)
        y[at(cell)] = T(Acc<T>((Acc<T>(x[at(cell)]) - mean) * inv_std * gamma[blockIdx.x] + beta[blockIdx.x]));
    if (threadIdx.x == 0) means[blockIdx.x] = mean, inv_stds[blockIdx.x] = inv_std;
}
