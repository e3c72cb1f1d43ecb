// Depthwise convolution, or its data gradient, with a filter that fits into registers.
#include "depthwise.cuh"

// A step adds its input to every live row, and finishes UP_H of those.
template <class Open, class SendFor, class Finish>
__device__ __forceinline__ void roll(const Work<T>& work, const T* filter, I first, I end, Open open, SendFor send_for, Finish finish) {
    // The step that finishes the band's first row, and then those before it that reach the row from the image.
    I lead = work.rows.pad - tap_row(0, 0), in_row = floor_div(first * DOWN_H - lead, UP_H);
    I out_row = (in_row * UP_H + lead) / DOWN_H;
    I earlier = max(I(0), min(I((LIVE - 1) / UP_H), floor_div(in_row + DOWN_H - 1, DOWN_H)));
    in_row -= earlier * DOWN_H, out_row -= earlier * UP_H;

    Raw raw[DOWN_H][CELLS] = {};
    work.read_step(in_row, raw);
    Values taps[K_H][K_W], totals[LIVE][STRIP] = {};
    UNROLL for (int ky = 0; ky < K_H; ky++) {
        UNROLL for (int k = 0; k < K_W; k++) taps[ky][k] = widened(fetch(filter + (ky * TAPS_W + k) * CHANNELS));
    }
    auto each_result = [&](auto visit) {
        UNROLL for (int r = 0; r < UP_H; r++) {
            if (out_row + r < first || out_row + r >= end) continue;
            UNROLL for (int j = 0; j < STRIP; j++)
                if (work.out.has(j)) visit(r, j, work.out_start + work.out.offset(out_row + r) + j * OUT_STEP);
        }
    };
    auto step = [&](bool has_input) {
        Values cells[DOWN_H][CELLS];
        work.open_step(in_row, raw, cells, open);
        if (out_row + UP_H < end) work.read_step(in_row + DOWN_H, raw);  // It arrives during this step's sums.
        decltype(send_for(0)) loaded[UP_H][STRIP];
        each_result([&](int r, int j, I at) { loaded[r][j] = send_for(at); });
        UNROLL for (int r = 0; r < LIVE; r++) {
            UNROLL for (int j = 0; j < STRIP; j++) totals[r][j] = r + UP_H < LIVE ? totals[r + UP_H][j] : Values{};
            UNROLL for (int a = 0; a < DOWN_H; a++) {
                if (!has_input || tap_row(a, r) < 0) continue;
                UNROLL for (int k = 0; k < K_W; k++) add_tap(totals[r], cells[a], k, taps[tap_row(a, r)][k]);
            }
        }
        each_result([&](int r, int j, I at) { finish(at, loaded[r][j], &totals[r][j]); });
        UNROLL for (int r = 0; r < UP_H && !HAS_ENDING; r++)
            if (out_row + r >= first && out_row + r < end) work.out.write(out_row + r, totals[r]);
        in_row += DOWN_H, out_row += UP_H;
    };
    // With no branch around them, the multiplications move the totals up for nothing.
    while (out_row < end) {
        ROLLED while (out_row < end && work.step_has_input(in_row)) step(true);
        step(false);
    }
}

KERNEL __launch_bounds__(THREADS, BLOCKS) depthwise_rolling(const T* in, const T* W, T* out, Geometry g) {
    own_band(g, in, out, [&](const Work<T>& work, I channel, I first, I end) {
        with_opening(g, channel, [&](auto open) {
            with_ending(g, channel, [&](auto send_for, auto finish) {
                if (first < end) roll(work, W + channel, first, end, open, send_for, finish);
            });
        });
    });
}
