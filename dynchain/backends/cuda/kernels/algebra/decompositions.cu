// Householder reflections and Jacobi rotations. Vectors are the rows of dense stacks of matrices, scaled to about 1.
#include "block.cuh"

// Reflects y, from cell k on, in the plane that takes x to a multiple of unit vector k. That multiple is returned,
// with LAPACK's sign. A block calls it together, and each cell of y belongs to one thread whatever k is.
__device__ inline double reflect(const double* x, double* y, Index k, Index length) {
    double head = x[k], tail = 0, product = 0, y_head = 0;
    for (Index i = threadIdx.x; i < length; i += blockDim.x) {
        if (i > k) tail += x[i] * x[i];
        if (y && i > k) product += x[i] * y[i];
        if (y && i == k) y_head = y[i];
    }
    tail = lanes_reduce(tail, blockDim.x, Sum());
    if (tail < 1e-290) return head;
    double multiple = -copysign(sqrt(head * head + tail), head), lead = head - multiple;
    double share = lanes_reduce(product + lead * y_head, blockDim.x, Sum()) / (multiple * lead);
    for (Index i = threadIdx.x; y && i < length; i += blockDim.x)
        if (i >= k) y[i] += share * (i == k ? lead : x[i]);
    return multiple;
}

// Step k of QR: a block reflects one of the vectors from k on. Vector k stays, and stands for its reflection.
KERNEL reflect_later(double* vectors, double* diagonal, Index count, Index length, Index k) {
    Index matrix = blockIdx.x / (count - k), later = blockIdx.x % (count - k);
    double* x = vectors + (matrix * count + k) * length;
    double multiple = reflect(x, later ? x + later * length : nullptr, k, length);
    if (!later && !threadIdx.x) diagonal[matrix * minimum(count, length) + k] = multiple;
}

// A block makes one of the `wanted` columns of Q, as a row.
KERNEL reflect_units(const double* vectors, double* units, Index count, Index length, Index wanted) {
    Index matrix = blockIdx.x / wanted, unit = blockIdx.x % wanted;
    double* y = units + blockIdx.x * length;
    for (Index i = threadIdx.x; i < length; i += blockDim.x) y[i] = i == unit;
    for (Index k = minimum(unit, count - 1); k >= 0; k--) reflect(vectors + (matrix * count + k) * length, y, k, length);
}

// The two of an even number of players who meet at a table in a round. In `players - 1` rounds, all meet.
__device__ inline Pack<int, 2> opponents(int players, int round, int table) {
    return {{table ? (round + table) % (players - 1) : players - 1, (round - table + players - 1) % (players - 1)}};
}

// A warp turns two rows of 2 n cells until their first halves are orthogonal. Returns whether they were not.
__device__ inline bool rotate(double* x, double* y, Index n) {
    double xx = 0, yy = 0, xy = 0;
    for (Index i = threadIdx.x % 32; i < n; i += 32) xx += x[i] * x[i], yy += y[i] * y[i], xy += x[i] * y[i];
    xx = lanes_reduce(xx, 32, Sum()), yy = lanes_reduce(yy, 32, Sum()), xy = lanes_reduce(xy, 32, Sum());
    // A row that is all rounding error has no direction worth keeping.
    if (minimum(xx, yy) < 1e-34 || xy * xy <= 1e-31 * (n + 8) * xx * yy) return false;
    double cotangent = (yy - xx) / (2 * xy), tangent = copysign(1.0, cotangent) / (fabs(cotangent) + sqrt(1 + cotangent * cotangent));
    double c = 1 / sqrt(1 + tangent * tangent), s = c * tangent;
    for (Index i = threadIdx.x % 32; i < 2 * n; i += 32) {
        double a = x[i], b = y[i];
        x[i] = c * a - s * b;
        y[i] = s * a + c * b;
    }
    return true;
}

// Rows are in `teams`, of one for each warp. A block rotates all pairs among two teams, up to `passes` times.
// `turned` marks the matrices that this sweep has not left alone, and `before`, if given, those of the last sweep.
KERNEL __launch_bounds__(512) rotate_teams(double* rows, const int* before, int* turned, Index n, int teams, int round, int passes) {
    Index matrix = blockIdx.x / (teams / 2);
    if (before && !before[matrix]) return;
    rows += matrix * n * 2 * n;
    int size = blockDim.x / 32;
    auto team = opponents(teams, round, blockIdx.x % (teams / 2));
    __shared__ int last_turn;
    if (!threadIdx.x) last_turn = -1;
    __syncthreads();
    for (int pass = 0; pass < passes; pass++) {
        bool has_turned = false;
        for (int inner = 0; inner < 2 * size - 1; inner++) {
            auto pair = opponents(2 * size, inner, threadIdx.x / 32);
            Index i = team[pair[0] >= size] * size + pair[0] % size, j = team[pair[1] >= size] * size + pair[1] % size;
            if (i < n && j < n) has_turned |= rotate(rows + i * 2 * n, rows + j * 2 * n, n);
            __syncthreads();
        }
        if (has_turned && threadIdx.x % 32 == 0) atomicMax(&last_turn, pass);
        __syncthreads();
        if (last_turn < pass) return;
    }
    if (!threadIdx.x) turned[matrix] = 1;
}
