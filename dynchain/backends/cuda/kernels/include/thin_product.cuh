// A block's product of 16 rows of weights with TILES * 8 rows of x, on tensor cores. float32 is rounded to TF32.
// Parameters: W, the type of both; WARPS, which share the rows' length out between them; TILES.
#include "mma.cuh"

constexpr int SPAN = 16 / sizeof(W), COLUMNS = TILES * 8;

// weights_of(row) and x_of(column) give aligned rows of `length` cells, or null. Leaves each warp's share in `sums`.
template <class Weights, class X>
__device__ inline void thin_product(float (&sums)[WARPS][COLUMNS][17], Weights weights_of, X x_of, int length) {
    int warp = threadIdx.x / 32, group = threadIdx.x % 32 / 4, member = threadIdx.x % 4;
    float c[TILES][4] = {};
#if __CUDA_ARCH__ >= 800
    constexpr int ROWS = 2 + TILES, AHEAD = 18 / ROWS, STEP = WARPS * 4 * SPAN;
    const W* rows[ROWS];
    UNROLL for (int r = 0; r < ROWS; r++) rows[r] = r < 2 ? weights_of(r * 8 + group) : x_of((r - 2) * 8 + group);
    for (int start = warp * 4 * SPAN; start < length; start += AHEAD * STEP) {
        PackBits<unsigned, 4> held[AHEAD][ROWS];
        UNROLL for (int k = 0; k < AHEAD; k++) {
            int at = start + k * STEP + member * SPAN;
            UNROLL for (int r = 0; r < ROWS; r++)
                held[k][r].word = rows[r] && at < length ? *reinterpret_cast<const uint4*>(rows[r] + at) : uint4{};
        }
        UNROLL for (int k = 0; k < AHEAD; k++) {
            Run low = rounded_for_mma<W>(held[k][0].pack), high = rounded_for_mma<W>(held[k][1].pack);
            UNROLL for (int tile = 0; tile < TILES; tile++) {
                Run x = rounded_for_mma<W>(held[k][2 + tile].pack);
                UNROLL for (int i = 0; i < 4; i += 2) mma<W>(c[tile], low[i], high[i], low[i + 1], high[i + 1], x[i], x[i + 1]);
            }
        }
    }
#else
    for (int i = 0; i < TILES * 4; i++) {
        const W *a = weights_of(i % 4 / 2 * 8 + group), *b = x_of(i / 4 * 8 + 2 * member + i % 2);
        for (int at = warp; a && b && at < length; at += WARPS) c[i / 4][i % 4] += float(a[at]) * float(b[at]);
    }
#endif
    UNROLL for (int i = 0; i < TILES * 4; i++) sums[warp][i / 4 * 8 + 2 * member + i % 2][i % 4 / 2 * 8 + group] = c[i / 4][i % 4];
    __syncthreads();
}
