// Stands for hopper.cuh, with plain loops. Boxes are not swizzled, and a tensor map is the address, four sizes and three steps.
alignas(16) static char memory[200 << 10];
inline unsigned first_box() { return 0; }
inline char* in_memory(unsigned address) { return memory + address; }
inline H& cell_of(unsigned box, int row, int column) { return reinterpret_cast<H*>(memory + box)[row * BOX + column]; }

inline unsigned rounded_pair(float low, float high) { return bits_as<unsigned>(Pack<H, 2>{{H(low), H(high)}}); }
inline float power_of_two(float x) { return exp2(x); }

struct Barrier { int bytes, laps; };
inline Barrier& barrier_at(unsigned address) { return *reinterpret_cast<Barrier*>(memory + address); }
inline void make_barrier(unsigned barrier) { barrier_at(barrier) = {}; }
inline void announce(unsigned barrier, int bytes) { barrier_at(barrier).bytes = bytes; }
inline void wait_for(unsigned barrier, int lap) {
    __syncthreads();
    if (barrier_at(barrier).laps % 2 == lap) __builtin_trap();  // A card would wait forever.
}

struct Corner { int column, row, head, sample; };
template <class Move> inline void each_cell(unsigned box, const TensorMap& map, Corner at, Move move) {
    const Index *sizes = map.cells + 1, *steps = map.cells + 5;
    if (at.head >= sizes[2] || at.sample >= sizes[3]) __builtin_trap();
    H* matrix = reinterpret_cast<H*>(map.cells[0]) + at.head * steps[1] + at.sample * steps[2];
    for (int y = at.row; y < at.row + BOX; y++)
        for (int x = at.column; x < at.column + BOX; x++)
            move(cell_of(box, y - at.row, x - at.column), x < sizes[0] && y < sizes[1] ? matrix + y * steps[0] + x : nullptr);
}
inline void fetch_box(unsigned box, const TensorMap& map, Corner at, unsigned barrier) {
    each_cell(box, map, at, [](H& cell, H* there) { cell = there ? *there : H(0); });
    barrier_at(barrier).laps += !(barrier_at(barrier).bytes -= BOX_BYTES);
}
inline void store_box(unsigned box, const TensorMap& map, Corner at) {
    each_cell(box, map, at, [](H& cell, H* there) { if (there) *there = cell; });
}
inline void show_stores_to_tma() {}
inline void finish_storing() {}

using Cells = float[32];
using Pairs = unsigned[16];
inline int row_of(int cell) { return threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + cell / 2 % 2 * 8; }
inline int column_of(int cell) { return cell / 4 * 8 + threadIdx.x % 4 * 2 + cell % 2; }

template <bool TRANSPOSES> inline void load_pairs(Pairs& pairs, unsigned box) {
    auto cell = [&](int i) { return TRANSPOSES ? cell_of(box, column_of(i), row_of(i)) : cell_of(box, row_of(i), column_of(i)); };
    for (int i = 0; i < 16; i++) pairs[i] = rounded_pair(cell(2 * i), cell(2 * i + 1));
}
inline void store_pairs(unsigned box, const Pairs& pairs) {
    for (int i = 0; i < 32; i++) cell_of(box, row_of(i), column_of(i)) = bits_as<Pack<H, 2>>(pairs[i / 2])[i % 2];
}

inline void begin_products() {}
inline void send_products() {}
template <int LEFT = 0> inline void finish_products(Cells&) {}

// Most of a test's time goes here. A table widens the cells, which g++ would do by a call.
#define QUICKLY __attribute__((optimize("O2"), no_sanitize("address", "undefined")))
QUICKLY inline float dot(unsigned a, unsigned b, int b_step, int count) {
    static float widened[1 << 16];
    if (!widened[0x3c00])
        for (int bits = 0; bits < 1 << 16; bits++) widened[bits] = bits_as<H>(bits);
    auto x = reinterpret_cast<const unsigned short*>(memory + a), y = reinterpret_cast<const unsigned short*>(memory + b);
    float sum = 0;
    for (int k = 0; k < count; k++) sum += widened[x[k]] * widened[y[k * b_step]];
    return sum;
}

template <int STEPS> inline void multiply_rows(Cells& d, unsigned a, unsigned b) {
    for (int i = 0; i < 32; i++) {
        d[i] = 0;
        for (int k = 0, far = 0; k < 16 * STEPS; k += BOX, far += BOX_BYTES)
            d[i] += dot(a + far + 2 * BOX * row_of(i), b + far + 2 * BOX * column_of(i), 1, min(16 * STEPS - k, BOX));
    }
}
inline void add_product(Cells& d, const Pairs& a, unsigned b) {
    constexpr unsigned SPARE = sizeof(memory) - BOX_BYTES;
    __syncwarp(), store_pairs(SPARE, a), __syncwarp();
    for (int i = 0; i < 32; i++) d[i] += dot(SPARE + 2 * BOX * row_of(i), b + 2 * column_of(i), BOX, BOX);
}
