// Lays the ROWS by COLUMNS cells of each window side by side, as the channels of a new channels-last image.
// Parameters: T; CHANNELS of x; ROWS and COLUMNS; FOLDED, the new channels, of which those beyond the cells are 0.

struct Axis { Index size, out_size, stride, pad, dilate, step; };
struct Geometry { Index threads, sample_step, channel_step; Axis rows, columns; };

// Takes the next place on an axis off `rest`, and gives the first cell of that window.
__device__ inline int first_cell(unsigned& rest, const Axis& axis) {
    unsigned place = rest % unsigned(axis.out_size);
    rest /= unsigned(axis.out_size);
    return int(place) * int(axis.stride) - int(axis.pad);
}

KERNEL fold_windows(const T* __restrict__ x, T* __restrict__ y, Geometry g) {
    constexpr int VEC = 16 / sizeof(T);
    if (thread_index() >= g.threads) return;
    unsigned rest = unsigned(thread_index()) / (FOLDED / VEC), first = unsigned(thread_index()) % (FOLDED / VEC) * VEC;
    int left = first_cell(rest, g.columns), top = first_cell(rest, g.rows);
    x += rest * g.sample_step;
    PackBits<T, VEC> cells;
    UNROLL for (int i = 0; i < VEC; i++) {
        unsigned tap = (first + i) / CHANNELS, channel = (first + i) % CHANNELS;
        int row = top + (ROWS > 1) * int(tap / COLUMNS) * int(g.rows.dilate), column = left + int(ROWS > 1 ? tap % COLUMNS : tap) * int(g.columns.dilate);
        bool is_real = tap < ROWS * COLUMNS && unsigned(row) < unsigned(g.rows.size) && unsigned(column) < unsigned(g.columns.size);
        cells.pack[i] = is_real ? x[int(channel) * int(g.channel_step) + row * int(g.rows.step) + column * int(g.columns.step)] : T{};
    }
    *reinterpret_cast<decltype(cells.word)*>(y + thread_index() * VEC) = cells.word;
}
