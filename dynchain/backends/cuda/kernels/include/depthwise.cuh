// Depthwise convolution of 2-d images, where a thread takes a STRIP of neighbouring columns, VEC channels deep, down a
// band of rows. Each cell that it loads serves many taps from registers, so that multiplications set the pace.
//
// Along each axis, tap k of output cell o reads input cell (o * DOWN + k - pad) / UP, if that is whole. The forward
// pass has its stride in DOWN. The data gradient has it in UP, and is given the filter reversed.
// Parameters: T; I, the index type; THREADS, and BLOCKS to a multiprocessor; CHANNELS, CHANNELS_LAST and VEC;
// TAPS_H and TAPS_W, of which K_H and K_W are held at once; STRIP, a multiple of UP_W; UP_H, UP_W, DOWN_H and DOWN_W;
// PHASE, which is -pad modulo UP_W; DILATED; LANES; RUN, the columns to a store, which is 1 for channels-last.
// These are constants too, because addresses and bounds would otherwise take a third of the instructions:
// IN_STEP and OUT_STEP, between a thread's columns; SURE_FROM and SURE_TO, the cells that are inside the input in every
// strip; WHOLE, if no strip reaches beyond the output.
// HAS_OPENING, HAS_ENDING and Jobs are for the slots that a compiled step may fill. See codegen/slots.py.
// A filter is a dense (TAPS_H, TAPS_W, CHANNELS).

#define ROLLED _Pragma("unroll 1")

// Steps are in elements. `pieces` counts the bands or strips for each remainder of the dilation.
struct Axis {
    Index in_size, out_size, pad, dilate, in_step, out_step, pieces;
};

struct Geometry : Jobs {
    Index batch, band, in_sample, in_channel, out_sample, out_channel;
    Axis rows, columns;
};

using Values = Pack<Acc<T>, VEC>;
// Values as they were loaded. They are widened only when needed, since that waits for the load.
using Raw = Pack<unsigned, (sizeof(T) * VEC + 3) / 4>;

constexpr int CELLS = (PHASE + (STRIP - 1) * DOWN_W + K_W - 1) / UP_W + 1;
// The rows of output that are unfinished at once.
constexpr int LIVE = (K_H + DOWN_H - 1) / DOWN_H > UP_H ? (K_H + DOWN_H - 1) / DOWN_H : UP_H;

__device__ inline I take(I& rest, Index size) {
    I before = rest;
    rest = before / I(size);
    return before - rest * I(size);
}

__device__ inline I floor_div(I a, I b) { return (a < 0 ? a - b + 1 : a) / b; }

template <class G, class Run> __device__ __forceinline__ void with_opening(const G& g, I channel, Run run) {
    if constexpr (HAS_OPENING) work(g.opening, channel, 0, [&](auto send_for, auto apply) { run([&](Values& cell) { apply(0, send_for(0), &cell); }); });
    else run([](Values&) {});
}

// Each thread leaves a part of the ending's sums.
template <class G, class Run> __device__ __forceinline__ void with_ending(const G& g, I channel, Run run) {
    if constexpr (HAS_ENDING) work(g.ending, channel, I(thread_index()) / (CHANNELS / VEC), run);
    else run([](I) { return 0; }, [](I, int, Values*) {});
}

// An axis as one thread sees it. The outputs that are a dilation apart form an undilated convolution of their own.
struct Line {
    I in_size, out_size, pad, in_step, out_step, in_start = 0, out_start = 0, piece;

    __device__ Line(const Axis& axis, I& rest)
        : in_size(axis.in_size), out_size(axis.out_size), pad(axis.pad), in_step(axis.in_step), out_step(axis.out_step) {
        if constexpr (DILATED) {
            I dilate = axis.dilate, first_out = take(rest, dilate), shift = floor_div(first_out - pad, dilate);
            I first_in = first_out - pad - shift * dilate;
            in_size = (in_size - first_in + dilate - 1) / dilate, out_size = (out_size - first_out + dilate - 1) / dilate;
            in_start = first_in * in_step, out_start = first_out * out_step;
            in_step *= dilate, out_step *= dilate, pad = -shift;
        }
        piece = take(rest, axis.pieces);
    }
};

__device__ inline Raw fetch(const T* from) {
    if constexpr (sizeof(T) * VEC == 2) {
        return {*reinterpret_cast<const unsigned short*>(from)};
    } else {
        PackBits<unsigned, sizeof(Raw) / 4> bits;
        bits.word = *reinterpret_cast<const decltype(bits.word)*>(from);
        return bits.pack;
    }
}

// Left free, the compiler widens after the next loads have begun, and so must first copy what they overwrite.
template <class Float> __device__ inline void pin(Float& value) {
#ifdef __CUDACC__
    asm volatile("" : "+f"(value));
#endif
}

__device__ inline Values widened(const Raw& raw) {
    Pack<T, VEC> stored;
    memcpy(&stored, &raw, sizeof(stored));
    Values values;
    UNROLL for (int v = 0; v < VEC; v++) {
        if constexpr (IS_BFLOAT16<T>) values[v] = __uint_as_float(v % 2 ? raw[v / 2] & 0xffff0000u : raw[v / 2] << 16);
        else values[v] = stored[v];
        if constexpr (sizeof(T) == 2) pin(values[v]);
    }
    return values;
}

template <int N> __device__ inline void widen(const Raw (&raw)[N], Values (&cells)[N]) {
    UNROLL for (int i = 0; i < N; i++) cells[i] = widened(raw[i]);
}

template <int N> __device__ inline void clear(Raw (&cells)[N]) {
    UNROLL for (int i = 0; i < N; i++) cells[i] = {};
}

// N neighbouring columns of an image. Those outside FROM to TO may lie outside it.
template <class Element, int N, I STEP, int FROM, int TO> struct Columns {
    Element* origin;
    I row_step, first, width;

    __device__ I offset(I row) const { return row * row_step + first * STEP; }
    __device__ bool has(int i) const { return (i >= FROM || first >= -i) && (i < TO || i < width - first); }

    // What lies outside is left as it is, so a buffer that starts as zeros stays padded.
    __device__ void read(I row, Raw (&cells)[N]) const {
        Element* start = origin + offset(row);
        UNROLL for (int i = 0; i < N; i++)
            if (has(i)) cells[i] = fetch(start + i * STEP);
    }

    __device__ void write(I row, const Values (&cells)[N]) const {
        Element* start = origin + offset(row);
        UNROLL for (int i = 0; i < N; i += RUN) {
            Pack<Acc<T>, RUN * VEC> values;
            UNROLL for (int v = 0; v < RUN * VEC; v++) values[v] = cells[i + v / VEC][v % VEC];
            if (has(i)) store(start + i * STEP, values);
        }
    }
};

using InputColumns = Columns<const T, CELLS, IN_STEP, SURE_FROM, SURE_TO>;

__device__ inline void add_product(Values& totals, const Values& a, const Values& b) {
    UNROLL for (int v = 0; v < VEC; v++) totals[v] += a[v] * b[v];
}

// Adds the share of the tap in column k to a row of the strip.
__device__ inline void add_tap(Values (&totals)[STRIP], const Values (&cells)[CELLS], int k, const Values& tap) {
    UNROLL for (int j = 0; j < STRIP; j++) {
        int position = PHASE + j * DOWN_W + k;
        if (position % UP_W == 0) add_product(totals[j], cells[position / UP_W], tap);
    }
}

// A step takes DOWN_H rows of input. This is the row of taps between the a-th of them and the r-th live row of output.
__device__ constexpr int tap_row(int a, int r) { return K_H - DOWN_H + a - r * DOWN_H; }

// What one thread works on. `rest` numbers the strips of an image, then its bands, then the images.
template <class Out> struct Work {
    Line columns, rows;
    InputColumns in;
    Columns<Out, STRIP, OUT_STEP, 0, WHOLE ? STRIP : 0> out;
    I out_start;

    __device__ Work(const Geometry& g, I& rest) : columns(g.columns, rest), rows(g.rows, rest) {}

    __device__ void place(const Geometry& g, const T* input, Out* output, I sample, I channel) {
        input += sample * I(g.in_sample) + channel * I(g.in_channel) + rows.in_start + columns.in_start;
        out_start = sample * I(g.out_sample) + channel * I(g.out_channel) + rows.out_start + columns.out_start;
        I first = columns.piece * STRIP;
        in = {input, rows.in_step, (first * DOWN_W - columns.pad - PHASE) / UP_W, columns.in_size};
        out = {output + out_start, rows.out_step, first, columns.out_size};
    }

    __device__ bool step_has_input(I row) const { return row > -DOWN_H && row < rows.in_size; }

    __device__ void read_step(I row, Raw (&raw)[DOWN_H][CELLS]) const {
        UNROLL for (int a = 0; a < DOWN_H; a++) {
            if (row + a >= 0 && row + a < rows.in_size) in.read(row + a, raw[a]);
            else if (DOWN_H > 1) clear(raw[a]);  // A step with no input at all is never multiplied.
        }
    }

    // Padding stays zero.
    template <class Open> __device__ __forceinline__ void open_step(I row, const Raw (&raw)[DOWN_H][CELLS], Values (&cells)[DOWN_H][CELLS], Open open) const {
        UNROLL for (int a = 0; a < DOWN_H; a++) {
            widen(raw[a], cells[a]);
            bool has_row = DOWN_H == 1 || (row + a >= 0 && row + a < rows.in_size);
            UNROLL for (int i = 0; i < CELLS && HAS_OPENING; i++) {
                open(cells[a][i]);
                if (!(has_row && in.has(i))) cells[a][i] = {};
            }
        }
    }
};

// Calls run(work, first channel, first row, end row) for this thread, whose band may be empty. Threads follow the order of memory.
template <class Run> __device__ inline void own_band(const Geometry& g, const T* in, T* out, Run run) {
    I rest = thread_index(), channel = 0;
    if (CHANNELS_LAST) channel = take(rest, CHANNELS / VEC) * VEC;
    Work<T> work(g, rest);
    if (!CHANNELS_LAST) channel = take(rest, CHANNELS / VEC) * VEC;
    I first = work.rows.piece * I(g.band), end = min(first + I(g.band), work.rows.out_size);
    if (rest >= g.batch) return;
    work.place(g, in, out, rest, channel);
    run(work, channel, first, end);
}
