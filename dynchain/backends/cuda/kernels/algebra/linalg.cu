// Steps of factorisations, on dense stacks of matrices with n rows.
#include "block.cuh"

// Each matrix, with columns of the identity matrix to its right.
KERNEL extend(const double* a, double* work, Index size, Index n, Index width) {
    Index i = thread_index(), row = i / width, column = i % width;
    if (i < size) work[i] = column < n ? a[row * n + column] : column - n == row % n;
}

// One step of Gauss-Jordan elimination with partial pivoting. blockIdx.x is the matrix, and gridDim.y blocks share it.
KERNEL eliminate(const double* from, double* to, double* determinants, Index n, Index width, Index k, Index* fault) {
    from += blockIdx.x * n * width;
    to += blockIdx.x * n * width;
    double best = -1;
    Index chosen = n;
    for (Index row = k + threadIdx.x; row < n; row += blockDim.x) {
        double size = magnitude(from[row * width + k]);
        if (size != size) size = INF;
        if (size > best) best = size, chosen = row;
    }
    double largest = lanes_reduce(best, blockDim.x, Max());
    chosen = lanes_reduce(best == largest ? chosen : n, blockDim.x, Min());
    double pivot = from[chosen * width + k];
    if (blockIdx.y == 0 && threadIdx.x == 0) determinants[blockIdx.x] *= chosen == k ? pivot : -pivot;
    if (fault && pivot == 0 && threadIdx.x == 0) report_index(fault, k, n);

    for (Index at = Index(blockIdx.y) * blockDim.x + threadIdx.x; at < n * width; at += Index(gridDim.y) * blockDim.x) {
        Index row = at / width, column = at % width;
        if (pivot == 0) {  // The determinant stays 0, and there is no inverse.
            to[at] = column < n ? from[at] : NOT_A_NUMBER;
            continue;
        }
        const double* old_row = from + (row == chosen ? k : row) * width;
        double leading = from[chosen * width + column];
        to[at] = row == k ? leading / pivot : old_row[column] - old_row[k] / pivot * leading;
    }
}

// Column k of the lower factor, from the columns before it. A thread takes one row.
KERNEL cholesky_column(const double* a, double* factor, Index rows, Index n, Index k, Index* fault) {
    Index i = thread_index(), row = i % n, pivot_row = i - row + k;
    if (i >= rows) return;
    double value = a[i * n + k], square = a[pivot_row * n + k];
    for (Index j = 0; j < k && row >= k; j++) {
        value -= factor[i * n + j] * factor[pivot_row * n + j];
        square -= factor[pivot_row * n + j] * factor[pivot_row * n + j];
    }
    if (row == k && square <= 0) report_index(fault, k, n);
    factor[i * n + k] = row < k ? 0 : !(square > 0) ? NOT_A_NUMBER : row == k ? sqrt(square) : value / sqrt(square);
}
