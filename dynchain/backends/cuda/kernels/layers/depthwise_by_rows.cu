// Depthwise convolution, or its data gradient, with a filter of any size.
#include "depthwise.cuh"

// Each row of output goes through the filter, K_W taps at a time.
KERNEL __launch_bounds__(THREADS, BLOCKS) depthwise_by_rows(const T* in, const T* W, T* out, Geometry g) {
    own_band(g, in, out, [&](const Work<T>& work, I channel, I first, I end) {
        ROLLED for (I out_row = first; out_row < end; out_row++) {
            Values totals[STRIP] = {};
            I top = out_row * DOWN_H - work.rows.pad;
            I first_row = max(I(0), floor_div(top + UP_H - 1, UP_H));
            I end_row = min(work.rows.in_size, floor_div(top + TAPS_H - 1, UP_H) + 1);
            InputColumns input = work.in;
            ROLLED for (I left = 0; left < TAPS_W; left += K_W, input.first += K_W / UP_W) {
                Raw raw[CELLS] = {};
                ROLLED for (I in_row = first_row; in_row < end_row; in_row++) {
                    input.read(in_row, raw);
                    const T* taps = W + channel + ((in_row * UP_H - top) * TAPS_W + left) * CHANNELS;
                    Values cells[CELLS];
                    widen(raw, cells);
                    UNROLL for (int k = 0; k < K_W; k++)
                        if (TAPS_W % K_W == 0 || left + k < TAPS_W)
                            add_tap(totals, cells, k, widened(fetch(taps + k * CHANNELS)));
                }
            }
            work.out.write(out_row, totals);
        }
    });
}
