// Layer and RMS normalization of the rows of a dense (rows, length) array.
// Parameters: T and P, the types of x and of gamma and beta; CENTRED, whether the mean is subtracted; VEC, elements to
// an access; THREADS to a block; LANES, threads to a row; ITEMS, accesses that a thread keeps in registers; HELD,
// whether those cover the row, which is otherwise read again for each pass, by a whole block.
// Means are taken relative to a row's first cell, so that a large offset costs no accuracy. That cell is saved too,
// since x may be written to before backward.
#include "block.cuh"

using A = Acc<T>;
using Values = Pack<A, VEC>;
using Statistics = Pack<A, CENTRED ? 4 : 2>;  // The mean, 1 / sqrt(variance + eps), and if CENTRED the first cell.
constexpr int ROWS = THREADS / LANES;

// A thread's share of one row of x, and if N is 2 of gy as well.
template <int N> struct Row {
    const T* cells;
    const T* gradients;
    Index length;  // 0 for a thread beyond the last row, which still takes part in the sums.
    PackBits<T, VEC> raw[ITEMS];
    PackBits<T, VEC> raw_gradients[ITEMS];

    __device__ Row(const T* x, const T* gy, Index row, Index rows, Index row_length) {
        length = row < rows ? row_length : 0;
        cells = x + row * length;
        gradients = N == 2 ? gy + row * length : gy;
        if (HELD) fetch(0);
    }

    __device__ static int column(int item) { return (item * LANES + threadIdx.x % LANES) * VEC; }

    __device__ void fetch(Index start) {
        UNROLL for (int k = 0; k < ITEMS; k++) {
            Index at = start + column(k);
            if (at >= length) continue;
            raw[k].word = *reinterpret_cast<const decltype(raw[k].word)*>(cells + at);
            if (N == 2) raw_gradients[k].word = *reinterpret_cast<const decltype(raw_gradients[k].word)*>(gradients + at);
        }
    }

    __device__ A first() const { return CENTRED && length ? A(cells[0]) : A(0); }

    // Calls body(item, column, values of each array).
    template <class Body> __device__ void each(Body body) {
        for (Index start = 0; start < (HELD ? 1 : length); start += ITEMS * LANES * VEC) {
            if (!HELD) fetch(start);
            UNROLL for (int k = 0; k < ITEMS; k++) {
                if (start + column(k) >= length) break;
                Values values[N];
                UNROLL for (int i = 0; i < VEC; i++) {
                    values[0][i] = raw[k].pack[i];
                    if (N == 2) values[N - 1][i] = raw_gradients[k].pack[i];
                }
                body(k, start + column(k), values);
            }
        }
    }
};

__device__ inline Values parameter(const P* values, Index column, A absent) {
    if (values) return load<VEC>(values + column);
    Values filled;
    UNROLL for (int i = 0; i < VEC; i++) filled[i] = absent;
    return filled;
}

// gamma and beta may be null.
KERNEL __launch_bounds__(THREADS) forward(
    const T* x, const P* gamma, const P* beta, T* y, Statistics* statistics, Index rows, Index length, Acc<T> eps) {
    Index at = Index(blockIdx.x) * ROWS + threadIdx.x / LANES;
    Row<1> row(x, nullptr, at, rows, length);
    A first = row.first(), mean = 0, squares = 0, share = A(1) / A(length);
    if (CENTRED) {
        row.each([&](int, Index, Values* in) { UNROLL for (int i = 0; i < VEC; i++) mean += in[0][i] - first; });
        mean = lanes_reduce(mean, LANES, Sum()) * share;
    }
    row.each([&](int, Index, Values* in) {
        UNROLL for (int i = 0; i < VEC; i++) squares += (in[0][i] - first - mean) * (in[0][i] - first - mean);
    });
    A variance = lanes_reduce(squares, LANES, Sum()) * share + eps;
    A inv_std = rsqrt(variance) + 0 * variance;  // NaN, and not 0, if the squares have overflowed.
    Statistics saved = {{mean, inv_std}};
    if (CENTRED) saved[2] = first;
    if (at < rows && threadIdx.x % LANES == 0) statistics[at] = saved;
    row.each([&](int, Index column, Values* in) {
        Values weight = parameter(gamma, column, 1), out = parameter(beta, column, 0);
        UNROLL for (int i = 0; i < VEC; i++) out[i] += (in[0][i] - first - mean) * inv_std * weight[i];
        store(y + at * length + column, out);
    });
}

// Each block takes every gridDim.x-th set of rows. `partials`, unless null, is (gridDim.x, 1 + CENTRED, length), and
// takes the block's share of the gradients of gamma and beta.
KERNEL __launch_bounds__(THREADS, 512 / THREADS) backward(
    const T* x, const T* gy, const P* gamma, const Statistics* statistics,
    T* __restrict__ gx, A* partials, Index rows, Index length) {
    constexpr int KINDS = 1 + CENTRED;
    Values totals[ITEMS][2] = {};
    A share = A(1) / A(length);
    auto own_partials = [&](int kind) { return partials + (Index(blockIdx.x) * KINDS + kind) * length; };
    for (Index set = Index(blockIdx.x) * ROWS; set < rows; set += Index(gridDim.x) * ROWS) {
        Index at = set + threadIdx.x / LANES;
        Row<2> row(x, gy, at, rows, length);
        Statistics saved = statistics[min(at, rows - 1)];
        A first = CENTRED ? saved[2] : 0, mean = CENTRED ? saved[0] : 0, inv_std = saved[1], plain = 0, along = 0;
        row.each([&](int k, Index column, Values* in) {
            Values weight = parameter(gamma, column, 1);
            if (!HELD && partials) {
                UNROLL for (int kind = 0; kind < KINDS; kind++)
                    totals[k][kind] = set == blockIdx.x ? Values{} : load<VEC>(own_partials(kind) + column);
            }
            UNROLL for (int i = 0; i < VEC; i++) {
                A product = in[1][i] * ((in[0][i] - first - mean) * inv_std);
                totals[k][0][i] += product, totals[k][1][i] += in[1][i];
                along += product * weight[i], plain += in[1][i] * weight[i];
            }
            if (!HELD && partials) {
                UNROLL for (int kind = 0; kind < KINDS; kind++) store(own_partials(kind) + column, totals[k][kind]);
            }
        });
        // gx = gy * gamma * inv_std + (x - first) * slope + offset
        A slope = -lanes_reduce(along, LANES, Sum()) * share * inv_std * inv_std;
        A offset = CENTRED ? -lanes_reduce(plain, LANES, Sum()) * share * inv_std - mean * slope : 0;
        row.each([&](int, Index column, Values* in) {
            Values out = parameter(gamma, column, 1);
            UNROLL for (int i = 0; i < VEC; i++)
                out[i] = in[1][i] * (out[i] * inv_std) + ((in[0][i] - first) * slope + offset);
            store(gx + at * length + column, out);
        });
    }
    if (!HELD || !partials) return;
    UNROLL for (int k = 0; k < ITEMS; k++) {
        UNROLL for (int kind = 0; kind < KINDS; kind++) {
            Values sums = ROWS > 1 ? column_reduce<THREADS>(totals[k][kind], LANES, Sum()) : totals[k][kind];
            if (threadIdx.x < LANES && Row<2>::column(k) < length) store(own_partials(kind) + Row<2>::column(k), sums);
        }
    }
}
