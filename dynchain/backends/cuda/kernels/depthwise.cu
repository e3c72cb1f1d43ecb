// Convolution with one filter for each channel, where a matrix product would have nothing to reuse.
// Parameters: T; those of window.cuh.
#include "block.cuh"
#include "window.cuh"

constexpr int THREADS = 256;
using Values = Pack<Acc<T>, VEC>;

__device__ inline void add_product(Values& totals, const Values& a, const Values& b) {
    UNROLL for (int i = 0; i < VEC; i++) totals[i] += a[i] * b[i];
}

KERNEL depthwise_forward(const T* x, const T* W, T* y, Geometry g, Strides of_x, Strides of_W, Strides of_y) {
    Site site = own_site(g, g.out_size);
    if (site.sample >= g.batch) return;
    x += plane_offset(g, site, of_x);
    W += plane_offset(g, site, of_W);
    Values totals = {};
    FOR_EACH_TAP {
        Position k = tap_position(tap), in;
        if (cell_under(g, site.cell, k, in))
            add_product(totals, load<VEC>(x + offset(in, of_x.cell)), load<VEC>(W + offset(k, of_W.tap)));
    }
    store(y + plane_offset(g, site, of_y) + offset(site.cell, of_y.cell), totals);
}

KERNEL depthwise_backward_data(T* gx, const T* W, const T* gy, Geometry g, Strides of_x, Strides of_W, Strides of_y) {
    Site site = own_site(g, g.in_size);
    if (site.sample >= g.batch) return;
    gy += plane_offset(g, site, of_y);
    W += plane_offset(g, site, of_W);
    Values totals = {};
    FOR_EACH_TAP {
        Position k = tap_position(tap), out;
        if (window_over(g, site.cell, k, out))
            add_product(totals, load<VEC>(gy + offset(out, of_y.cell)), load<VEC>(W + offset(k, of_W.tap)));
    }
    store(gx + plane_offset(g, site, of_x) + offset(site.cell, of_x.cell), totals);
}

// A block takes `width` vectors of channels, and its share of the batch's `windows`.
// `parts` is (gridDim.y, channels, TAPS), to be summed over its first axis.
KERNEL __launch_bounds__(THREADS) depthwise_backward_filter(
    const T* x, const T* gy, Acc<T>* parts, Index windows, int width, Geometry g, Strides of_x, Strides of_y) {
    Site site;
    site.channel = (I(blockIdx.x) * width + threadIdx.x % width) * VEC;
    int height = THREADS / width;
    Values totals[TAPS] = {};
    if (site.channel < g.channels) {
        for (Index window = blockIdx.y * height + threadIdx.x / width; window < windows; window += gridDim.y * height) {
            site.sample = window;
            site.cell = take_position(site.sample, g.out_size);
            Values gradient = load<VEC>(gy + plane_offset(g, site, of_y) + offset(site.cell, of_y.cell));
            const T* plane = x + plane_offset(g, site, of_x);
            FOR_EACH_TAP {
                Position in;
                if (cell_under(g, site.cell, tap_position(tap), in))
                    add_product(totals[tap], gradient, load<VEC>(plane + offset(in, of_x.cell)));
            }
        }
    }
    FOR_EACH_TAP {
        Values sums = column_reduce<THREADS>(totals[tap], width, Sum());
        if (site.channel < g.channels && threadIdx.x < width) {
            UNROLL for (int i = 0; i < VEC; i++) parts[(blockIdx.y * g.channels + site.channel + i) * TAPS + tap] = sums[i];
        }
    }
}
