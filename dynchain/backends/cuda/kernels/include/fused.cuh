// What the kernels that codegen/fused.py generates have in common.
#include "block.cuh"
#include "lookup.cuh"

#define EACH(index, count) UNROLL for (int index = 0; index < count; index++)
#ifndef TOGETHER
#define TOGETHER() __syncthreads()
#endif

// A number to divide by, with the multiplier and the shift that do so for any dividend below 2 ** 31.
struct Divisor {
    Index value, multiplier, shift;
};

// Divides `n`, and gives the remainder.
__device__ inline int divide(int& n, const Divisor& by) {
    int whole = (__umulhi(n, unsigned(by.multiplier)) + unsigned(n)) >> int(by.shift), left = n - whole * int(by.value);
    n = whole;
    return left;
}
__device__ inline Index divide(Index& n, const Divisor& by) {
    Index left = n % by.value;
    n /= by.value;
    return left;
}

template <class T, int N> __device__ inline void fetch(PackBits<T, N>& to, const T* from) {
    to.word = *reinterpret_cast<const decltype(to.word)*>(from);
}

// `to` is aligned to the whole of `values`.
template <class T, int N> __device__ inline void add_atomically(T* to, const Pack<T, N>& values) {
#if __CUDA_ARCH__ >= 900
    if constexpr (sizeof(T) == 4 && N % 4 == 0) {
        UNROLL for (int i = 0; i < N; i += 4)
            asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(to + i), "f"(values[i]), "f"(values[i + 1]),
                         "f"(values[i + 2]), "f"(values[i + 3]) : "memory");
    } else
#endif
    EACH(i, N) atomicAdd(to + i, values[i]);
}

// `x` as it would be after a trip through memory as T. A value may be computed in several kernels and compared between
// them, as a maximum's gradient does, so it must not depend on what is fused with it. The sums keep a product from
// being contracted with the next operation.
template <class T> __device__ inline Acc<T> rounded(Acc<T> x) { return T(x); }
template <> __device__ inline float rounded<float>(float x) { return __fadd_rn(x, -0.0f); }
template <> __device__ inline double rounded<double>(double x) { return __dadd_rn(x, -0.0); }
#if __CUDA_ARCH__ >= 800
template <> __device__ inline float rounded<bfloat16>(float x) { return __uint_as_float(bfloat16_pair(0, x)); }
#endif

// Combines the values of the threads that have the same `lane`, in a fixed order, and gives each of them the results.
template <int THREADS, class T, int N, class Op>
__device__ inline void rows_reduce(Pack<T, N>& values, int lane, int row, int lanes, int rows, Op op) {
    constexpr int PIECE = N * sizeof(T) * THREADS > 16384 ? 16384 / THREADS / sizeof(T) : N;
    __shared__ Pack<T, PIECE> cells[THREADS];
    UNROLL for (int first = 0; first < N; first += PIECE) {
        Pack<T, PIECE> own;
        EACH(i, PIECE) own[i] = values[first + i];
        TOGETHER();  // An earlier call may still be reading.
        for (int left = rows; left > 1;) {
            int half = (left + 1) / 2;
            if (row >= half && row < left) cells[threadIdx.x] = own;
            TOGETHER();
            if (row + half < left) {
                Pack<T, PIECE> other = cells[threadIdx.x + half * lanes];
                EACH(i, PIECE) own[i] = op(own[i], other[i]);
            }
            left = half;
        }
        if (row == 0) cells[lane] = own;
        TOGETHER();
        own = cells[lane];
        EACH(i, PIECE) values[first + i] = own[i];
    }
}
