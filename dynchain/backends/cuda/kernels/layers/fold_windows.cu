// Lays the ROWS by COLUMNS cells of each window side by side, as the channels of a new channels-last image.
// Parameters: T; CHANNELS of x; ROWS and COLUMNS; FOLDED, the new channels, of which those beyond the cells are 0.

struct Axis { Index size, out_size, stride, pad, dilate, step; };
struct Geometry { Index windows, sample_step, channel_step; Axis rows, columns; };

// Takes the next place on an axis off `rest`, and gives the first cell of that window.
__device__ inline int first_cell(unsigned& rest, const Axis& axis) {
    unsigned place = rest % unsigned(axis.out_size);
    rest /= unsigned(axis.out_size);
    return int(place) * int(axis.stride) - int(axis.pad);
}

// A thread gathers one window. The block's windows go through shared memory, so that neighbours store neighbours.
KERNEL fold_windows(const T* x, T* y, Geometry g) {
    constexpr int THREADS = 256, VEC = 16 / sizeof(T), WORDS = FOLDED / VEC;
    using Wide = Word<16>::type;
    __shared__ Wide gathered[THREADS][WORDS + 1];
    unsigned rest = minimum(thread_index(), g.windows - 1);
    int left = first_cell(rest, g.columns), top = first_cell(rest, g.rows);
    x += rest * g.sample_step;
    PackBits<T, VEC> cells[WORDS] = {};
    UNROLL for (int i = 0; i < ROWS * COLUMNS * CHANNELS; i++) {
        int row = top + i / CHANNELS / COLUMNS * int(g.rows.dilate), column = left + i / CHANNELS % COLUMNS * int(g.columns.dilate);
        if (unsigned(row) < unsigned(g.rows.size) && unsigned(column) < unsigned(g.columns.size))
            cells[i / VEC].pack[i % VEC] = x[i % CHANNELS * int(g.channel_step) + row * int(g.rows.step) + column * int(g.columns.step)];
    }
    UNROLL for (int i = 0; i < WORDS; i++) gathered[threadIdx.x][i] = cells[i].word;
    __syncthreads();
    Index first = Index(blockIdx.x) * THREADS * WORDS;
    UNROLL for (int i = 0; i < WORDS; i++)
        if (unsigned at = i * THREADS + threadIdx.x; first + at < g.windows * WORDS)
            reinterpret_cast<Wide*>(y)[first + at] = gathered[at / WORDS][at % WORDS];
}
