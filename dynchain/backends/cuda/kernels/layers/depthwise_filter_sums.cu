// The filter gradient of depthwise convolution, summed in a fixed order.
#include "depthwise.cuh"

// Adds a band's products of x and gy to `sums`, for the taps from row `top` on. Here the bands divide the rows of x.
template <class Open>
__device__ __forceinline__ void add_band(Values (&sums)[K_H][K_W], const Work<const T>& work, I band, I top, Open open) {
    I lead = work.rows.pad - top - tap_row(0, 0);
    I out_row = max(floor_div(lead, DOWN_H), I(1 - LIVE)) + work.rows.piece * band, in_row = out_row * DOWN_H - lead;
    I end = min(min(out_row + band, work.rows.out_size), floor_div(work.rows.in_size - 1 + lead, DOWN_H) + 1);
    if (out_row >= end) return;

    auto read_gradient = [&](I row, Raw (&cells)[STRIP]) {
        if (row >= 0 && row < work.rows.out_size) work.out.read(row, cells);
        else clear(cells);
    };
    Raw raw[DOWN_H][CELLS] = {}, arriving[LIVE][STRIP] = {};
    work.read_step(in_row, raw);
    UNROLL for (int r = 0; r < LIVE; r++) read_gradient(out_row + r, arriving[r]);
    Values gradients[LIVE][STRIP];
    UNROLL for (int r = 1; r < LIVE; r++) widen(arriving[r - 1], gradients[r]);

    ROLLED for (; out_row < end; in_row += DOWN_H, out_row++) {
        UNROLL for (int r = 1; r < LIVE; r++) {
            UNROLL for (int j = 0; j < STRIP; j++) gradients[r - 1][j] = gradients[r][j];
        }
        widen(arriving[LIVE - 1], gradients[LIVE - 1]);
        Values cells[DOWN_H][CELLS];
        work.open_step(in_row, raw, cells, open);
        if (out_row + 1 < end) {
            work.read_step(in_row + DOWN_H, raw);
            read_gradient(out_row + LIVE, arriving[LIVE - 1]);
        }
        UNROLL for (int a = 0; a < DOWN_H; a++) {
            UNROLL for (int r = 0; r < LIVE; r++) {
                if (tap_row(a, r) < 0) continue;
                UNROLL for (int j = 0; j < STRIP; j++) {
                    UNROLL for (int k = 0; k < K_W; k++)
                        add_product(sums[tap_row(a, r)][k], gradients[r][j], cells[a][j * DOWN_W + k]);
                }
            }
        }
    }
}

// blockIdx.x picks LANES vectors of channels and K_H by K_W taps, and blockIdx.y a share of the batch's `bands`.
// `parts` is (gridDim.y, CHANNELS, TAPS_H, TAPS_W), to be summed over its first axis.
KERNEL __launch_bounds__(THREADS, BLOCKS) depthwise_filter_sums(const T* x, const T* gy, Acc<T>* parts, I bands, Geometry g) {
    constexpr int SHARERS = THREADS / LANES, HELD = K_H * K_W;
    I block = blockIdx.x, sharer = threadIdx.x / LANES;
    I left = take(block, (TAPS_W + K_W - 1) / K_W) * K_W, top = take(block, (TAPS_H + K_H - 1) / K_H) * K_H;
    I first_channel = block * LANES * VEC, channel = first_channel + threadIdx.x % LANES * VEC;
    Values sums[K_H][K_W] = {};
    if (channel < CHANNELS && sharer < SHARERS) with_opening(g, channel, [&](auto open) {
        ROLLED for (I band = blockIdx.y * SHARERS + sharer; band < bands; band += gridDim.y * SHARERS) {
            I rest = band;
            Work<const T> work(g, rest);
            work.place(g, x, gy, rest, channel);
            work.in.first += left;
            add_band(sums, work, g.band, top, open);
        }
    });

    // The stride is odd, which spreads the threads over the banks.
    __shared__ Acc<T> of_thread[THREADS][VEC * HELD | 1];
    UNROLL for (int i = 0; i < VEC * HELD; i++) of_thread[threadIdx.x][i] = sums[i % HELD / K_W][i % K_W][i / HELD];
    __syncthreads();
    parts += Index(blockIdx.y) * CHANNELS * TAPS_H * TAPS_W;
    ROLLED for (unsigned i = threadIdx.x; i < LANES * VEC * HELD; i += THREADS) {
        Acc<T> total = 0;
        _Pragma("unroll 8") for (int from = 0; from < SHARERS; from++)
            total += of_thread[from * LANES + i / (VEC * HELD)][i % (VEC * HELD)];
        I owner = first_channel + i / HELD, row = top + i % HELD / K_W, column = left + i % K_W;
        if (owner < CHANNELS && row < TAPS_H && column < TAPS_W) parts[(owner * TAPS_H + row) * TAPS_W + column] = total;
    }
}
