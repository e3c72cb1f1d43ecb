// Attention that stores no scores, for Hopper. A block of one warpgroup owns 64 queries or keys of one head, and goes through
// the others in tiles of 64, of which the next is fetched meanwhile. Blocks that share a multiprocessor hide each other's waits.
// Dropout has the mask of layers/dropout.cu. Forward keeps it as bits, since to draw it takes longer than all the rest.
// Parameters: H, the type; STEPS and VALUE_STEPS, the sizes of a key and a value in sixteens; HAS_BIAS; DROPS; and
// IN_FOURS, whether the number of keys is a multiple of 4.
#include "hopper.cuh"
#include "philox.cuh"

constexpr int THREADS = 128, KEY_BOXES = (STEPS + 3) / 4, VALUE_BOXES = (VALUE_STEPS + 3) / 4, STAGES = 2;
constexpr int STAGE_BYTES = (KEY_BOXES + VALUE_BOXES + HAS_BIAS) * BOX_BYTES;
constexpr float LOG2_E = 1.44269504f;

struct Attention {
    TensorMap q, k, v, bias, gy, results[2];
    float* log_totals;  // To base 2, for whole tiles of queries.
    unsigned* kept;  // For each tile, a word for each query and the first 32 keys; and then for the others.
    const float* dots;  // Of each query's y and gy.
    const float *after, *from_the_end;  // For each own row, where the others that the bias does not hide end and begin.
    const Index *seed, *counter;
    int heads, queries, keys, bias_heads, bias_samples;
    unsigned threshold;
    float scale, factor;
    Index padding[5];
};

template <class T> __device__ inline T across(int lanes, T x, T (*combine)(T, T)) {
    UNROLL for (int step = 1; step < lanes; step *= 2) x = combine(x, __shfl_xor_sync(~0u, x, step));
    return x;
}
__device__ inline float larger(float a, float b) { return fmax(a, b); }
__device__ inline float added(float a, float b) { return a + b; }
__device__ inline int tiles_in(int count) { return (count + BOX - 1) / BOX; }

// A block's own rows, and its way through the tiles.
template <bool OWNS_KEYS, bool IS_BACKWARD> struct Walk {
    static constexpr int OWN_BYTES = (KEY_BOXES + IS_BACKWARD * VALUE_BOXES) * BOX_BYTES;
    const Attention& a;
    unsigned own = first_box();
    int own_count = OWNS_KEYS ? a.keys : a.queries, other_count = OWNS_KEYS ? a.queries : a.keys;
    int own_tile = blockIdx.x % tiles_in(own_count), matrix = blockIdx.x / tiles_in(own_count);
    int head = matrix % a.heads, sample = matrix / a.heads, first = 0, end = tiles_in(other_count);

    __device__ unsigned own_values() const { return own + KEY_BOXES * BOX_BYTES; }
    __device__ unsigned others(int tile) const { return own + OWN_BYTES + unsigned(tile - first) % STAGES * STAGE_BYTES; }
    __device__ unsigned other_values(int tile) const { return others(tile) + KEY_BOXES * BOX_BYTES; }
    __device__ unsigned bias(int tile) const { return other_values(tile) + VALUE_BOXES * BOX_BYTES; }
    __device__ unsigned barrier(int stage) const { return own + OWN_BYTES + STAGES * STAGE_BYTES + 8 * stage; }
    __device__ Index first_query(int tile) const { return (Index(matrix) * tiles_in(a.queries) + tile) * BOX; }
    __device__ unsigned* word(int tile) const {
        return a.kept + 2 * (first_query(OWNS_KEYS ? tile : own_tile) * tiles_in(a.keys) + (OWNS_KEYS ? own_tile : tile) * BOX);
    }
    __device__ float dot(int query) const { return query < a.queries ? a.dots[Index(matrix) * a.queries + query] / a.factor : 0; }

    __device__ void fetch(unsigned to, int boxes, const TensorMap& map, int tile, unsigned full) const {
        UNROLL for (int i = 0; i < boxes; i++) fetch_box(to + i * BOX_BYTES, map, {i * BOX, tile * BOX, head, sample}, full);
    }
    __device__ void send_for(int tile) const {
        if (threadIdx.x || tile >= end) return;
        unsigned full = barrier(unsigned(tile - first) % STAGES);
        announce(full, STAGE_BYTES);
        fetch(others(tile), KEY_BOXES, OWNS_KEYS ? a.q : a.k, tile, full);
        fetch(other_values(tile), VALUE_BOXES, OWNS_KEYS ? a.gy : a.v, tile, full);
        int key = (OWNS_KEYS ? own_tile : tile) * BOX, query = (OWNS_KEYS ? tile : own_tile) * BOX;
        if (HAS_BIAS) fetch_box(bias(tile), a.bias, {key, query, min(head, a.bias_heads - 1), min(sample, a.bias_samples - 1)}, full);
    }

    __device__ void start() {
        if (threadIdx.x <= STAGES) make_barrier(barrier(threadIdx.x));
        __syncthreads();
        wait_for_the_kernel_before();
        if (threadIdx.x == 0) {
            announce(barrier(STAGES), OWN_BYTES);
            fetch(own, KEY_BOXES, OWNS_KEYS ? a.k : a.q, own_tile, barrier(STAGES));
            fetch(own_values(), IS_BACKWARD * VALUE_BOXES, OWNS_KEYS ? a.v : a.gy, own_tile, barrier(STAGES));
        }
        if constexpr (HAS_BIAS) {
            Index before = Index(min(sample, a.bias_samples - 1) * a.bias_heads + min(head, a.bias_heads - 1)) * own_count;
            auto most = [&](const float* counts) {
                auto of = [&](int row) { return counts[before + min(own_tile * BOX + row, own_count - 1)]; };
                return __shfl_sync(~0u, int(across(32, larger(of(threadIdx.x % 32), of(threadIdx.x % 32 + 32)), larger)), 0);
            };
            first = (other_count - most(a.from_the_end)) / BOX, end = tiles_in(most(a.after));
        }
        UNROLL for (int i = 0; i < STAGES; i++) send_for(first + i);
    }
    __device__ void wait_for_own() const { wait_for(barrier(STAGES), 0); }
    __device__ void enter(int tile) const { wait_for(barrier(unsigned(tile - first) % STAGES), unsigned(tile - first) / STAGES % 2); }
    __device__ void leave(int tile) const { __syncthreads(), send_for(tile + STAGES); }

    // Adds the bias, and hides what lies beyond the last key. The scores still have to be multiplied by `to_base_two`.
    __device__ float to_base_two() const { return HAS_BIAS ? LOG2_E : a.scale * LOG2_E; }
    __device__ void complete(Cells& scores, int tile) const {
        if constexpr (HAS_BIAS) {
            Pairs biases;
            load_pairs<OWNS_KEYS>(biases, bias(tile));
            UNROLL for (int i = 0; i < 32; i++) {
                PackBits<H, 2> pair;
                pair.word = biases[i / 2];
                scores[i] = fmaf(scores[i], a.scale, pair.pack[i % 2]);
            }
        }
        if (int left = a.keys - tile * BOX; !OWNS_KEYS && left < BOX) {
            UNROLL for (int i = 0; i < 32; i++) scores[i] = i / 4 * 8 + i % 2 < left - int(threadIdx.x % 4 * 2) ? scores[i] : -INF;
        }
    }

    // Through `to`, which no product reads any more.
    template <int BOXES> __device__ void store(Cells (&sums)[BOXES], const float (&factors)[2], unsigned to, const TensorMap& map) const {
        UNROLL for (int box = 0; box < BOXES; box++) {
            Pairs pairs;
            UNROLL for (int i = 0; i < 16; i++) pairs[i] = rounded_pair(sums[box][2 * i] * factors[i % 2], sums[box][2 * i + 1] * factors[i % 2]);
            store_pairs(to + box * BOX_BYTES, pairs);
        }
        show_stores_to_tma();
        __syncthreads();
        if (threadIdx.x) return;
        UNROLL for (int box = 0; box < BOXES; box++) store_box(to + box * BOX_BYTES, map, {box * BOX, own_tile * BOX, head, sample});
        finish_storing();
    }
};

__device__ inline void round_cells(Pairs& pairs, const Cells& cells) {
    UNROLL for (int i = 0; i < 16; i++) pairs[i] = rounded_pair(cells[2 * i], cells[2 * i + 1]);
}

template <int BOXES> __device__ inline void add_products(Cells (&sums)[BOXES], const Pairs& a, unsigned b) {
    begin_products();
    UNROLL for (int box = 0; box < BOXES; box++) add_product(sums[box], a, b + box * BOX_BYTES);
    send_products();
}

template <int BOXES> __device__ inline void finish_all(Cells (&sums)[BOXES]) {
    UNROLL for (int box = 0; box < BOXES; box++) finish_products(sums[box]);
}

// Where queries are owned, a thread draws or loads one of its warp's words, and gets those of its two rows from the others.
__device__ inline int own_word() { return threadIdx.x % 32 / 16 * BOX + threadIdx.x / 32 * 16 + threadIdx.x % 16; }
__device__ inline int own_row(int second) { return threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + 8 * second; }

struct Kept {
    unsigned words[4];
    __device__ Kept(unsigned own) {
        UNROLL for (int i = 0; i < 4 && DROPS; i++) words[i] = __shfl_sync(~0u, own, threadIdx.x % 32 / 4 + 8 * i) >> threadIdx.x % 4 * 2;
    }
    __device__ bool has(int cell) const { return !DROPS || words[cell / 16 * 2 + cell / 2 % 2] & 1u << cell % 16 / 4 * 8 + cell % 2; }
};

// Whether each of the 32 weights from `position` on is kept.
__device__ inline unsigned drawn(const Index* key, Index position, unsigned threshold) {
    unsigned bits[2] = {};
    UNROLL for (int block = 0; block < 9 - IN_FOURS; block++) {
        auto words = philox(key, (position >> 2) + block);
        UNROLL for (int i = 0; i < 4; i++) bits[block / 8] |= words[i] >= threshold ? 1u << block % 8 * 4 + i : 0;
    }
    return IN_FOURS ? bits[0] : ((unsigned long long)bits[1] << 32 | bits[0]) >> (position & 3);
}

KERNEL __launch_bounds__(THREADS, FORWARD_BLOCKS) own_attention(const __grid_constant__ Attention a) {
    Walk<false, false> walk{a};
    walk.start();
    Index key[] = {DROPS ? *a.seed : 0, DROPS ? *a.counter : 0};
    Index position = (Index(walk.matrix) * a.queries + walk.own_tile * BOX + own_word() % BOX) * a.keys + own_word() / BOX * 32;
    Cells y[VALUE_BOXES] = {};
    float peaks[] = {-INF, -INF}, totals[] = {0, 0}, rate = walk.to_base_two();
    walk.wait_for_own();
    _Pragma("unroll 1") for (int tile = walk.first; tile < walk.end; tile++) {
        Cells s;
        walk.enter(tile);
        begin_products(), multiply_rows<STEPS>(s, walk.own, walk.others(tile)), send_products();
        Kept kept(DROPS ? walk.word(tile)[own_word()] = drawn(key, position + tile * BOX, a.threshold) : 0);
        finish_products(s);
        walk.complete(s, tile);
        UNROLL for (int row = 0; row < 2; row++) {
            float peak = peaks[row];
            UNROLL for (int i = 0; i < 16; i++) peak = larger(peak, s[i / 2 * 4 + 2 * row + i % 2]);
            peak = across(4, peak, larger);
            float fading = power_of_two((peaks[row] - peak) * rate);
            peaks[row] = peak, totals[row] *= fading;
            UNROLL for (int i = 0; i < 16 * VALUE_BOXES; i++) y[i / 16][i % 16 / 2 * 4 + 2 * row + i % 2] *= fading;
        }
        UNROLL for (int i = 0; i < 32; i++) {
            float power = power_of_two(fmaf(s[i], rate, -peaks[i / 2 % 2] * rate));
            totals[i / 2 % 2] += power, s[i] = kept.has(i) ? power : 0;
        }
        Pairs weights;
        round_cells(weights, s);
        add_products(y, weights, walk.other_values(tile));
        finish_all(y);
        walk.leave(tile);
    }
    float factors[2];
    UNROLL for (int row = 0; row < 2; row++) {
        float total = across(4, totals[row], added);
        factors[row] = a.factor / total;
        if (threadIdx.x % 4 == 0) a.log_totals[walk.first_query(walk.own_tile) + own_row(row)] = peaks[row] * rate + log2(total);
    }
    walk.store(y, factors, walk.others(walk.first), a.results[0]);
}

// Here and below, the gradients of the scores lack `factor * scale` until the end.
KERNEL __launch_bounds__(THREADS, QUERY_BLOCKS) own_attention_gq(const __grid_constant__ Attention a) {
    Walk<false, true> walk{a};
    walk.start();
    float log_totals[2], dots[2], rate = walk.to_base_two();
    UNROLL for (int row = 0; row < 2; row++)
        log_totals[row] = a.log_totals[walk.first_query(walk.own_tile) + own_row(row)], dots[row] = walk.dot(walk.own_tile * BOX + own_row(row));
    auto word_of = [&](int tile) { return DROPS && tile < walk.end ? walk.word(tile)[own_word()] : 0; };
    unsigned word = word_of(walk.first);
    Cells gq[KEY_BOXES] = {};
    walk.wait_for_own();
    _Pragma("unroll 1") for (int tile = walk.first; tile < walk.end; tile++) {
        Cells s, g;
        walk.enter(tile);
        begin_products(), multiply_rows<STEPS>(s, walk.own, walk.others(tile)), send_products();
        multiply_rows<VALUE_STEPS>(g, walk.own_values(), walk.other_values(tile)), send_products();
        Kept kept(word);
        word = word_of(tile + 1);
        finish_products<1>(s);
        walk.complete(s, tile);
        UNROLL for (int i = 0; i < 32; i++) s[i] = power_of_two(fmaf(s[i], rate, -log_totals[i / 2 % 2]));
        finish_products(g);
        UNROLL for (int i = 0; i < 32; i++) s[i] *= (kept.has(i) ? g[i] : 0) - dots[i / 2 % 2];
        Pairs gs;
        round_cells(gs, s);
        add_products(gq, gs, walk.others(tile));
        finish_all(gq);
        walk.leave(tile);
    }
    walk.store(gq, {a.factor * a.scale, a.factor * a.scale}, walk.own, a.results[0]);
}

// Its tiles are transposed, so what belongs to a query goes through shared memory, a tile ahead.
KERNEL __launch_bounds__(THREADS, KEY_BLOCKS) own_attention_gk_gv(const __grid_constant__ Attention a) {
    __shared__ Pack<float, 4> numbers[2][BOX / 2];  // For two queries: the logarithm of the total, and the dot.
    __shared__ Pack<unsigned, 2> words[2][BOX];
    Walk<true, true> walk{a};
    walk.start();
    float number = 0, rate = walk.to_base_two();
    unsigned word = 0, bit = 1u << own_row(0) % 32;
    auto send_for_numbers = [&](int tile) {
        if (tile >= walk.end) return;
        number = threadIdx.x % 2 ? walk.dot(tile * BOX + threadIdx.x / 2) : a.log_totals[walk.first_query(tile) + threadIdx.x / 2];
        if (DROPS) word = walk.word(tile)[threadIdx.x];
    };
    auto share_numbers = [&](int tile) {
        numbers[tile % 2][threadIdx.x / 4][threadIdx.x % 4] = number;
        if (DROPS) words[tile % 2][threadIdx.x / 2][threadIdx.x % 2] = word;
    };
    send_for_numbers(walk.first), share_numbers(walk.first), __syncthreads();
    Cells gk[KEY_BOXES] = {}, gv[VALUE_BOXES] = {};
    walk.wait_for_own();
    _Pragma("unroll 1") for (int tile = walk.first; tile < walk.end; tile++) {
        Cells s, g;
        send_for_numbers(tile + 1);
        walk.enter(tile);
        begin_products(), multiply_rows<STEPS>(s, walk.own, walk.others(tile)), send_products();
        multiply_rows<VALUE_STEPS>(g, walk.own_values(), walk.other_values(tile)), send_products();
        finish_products<1>(s);
        walk.complete(s, tile);
        auto number_of = [&](int cell, int which) { return numbers[tile % 2][cell / 4 * 4 + threadIdx.x % 4][cell % 2 * 2 + which]; };
        UNROLL for (int i = 0; i < 32; i++) s[i] = power_of_two(fmaf(s[i], rate, -number_of(i, 0)));
        finish_products(g);
        UNROLL for (int i = 0; i < 32; i++) {
            bool is_kept = !DROPS || words[tile % 2][threadIdx.x / 64 * 32 + i / 4 * 4 + threadIdx.x % 4][i % 2] & bit << i / 2 % 2 * 8;
            g[i] = s[i] * ((is_kept ? g[i] : 0) - number_of(i, 1)), s[i] = is_kept ? s[i] : 0;
        }
        Pairs weights, gs;
        round_cells(weights, s), round_cells(gs, g);
        add_products(gv, weights, walk.other_values(tile)), add_products(gk, gs, walk.others(tile));
        share_numbers(tile + 1);
        finish_all(gv), finish_all(gk);
        walk.leave(tile);
    }
    walk.store(gk, {a.factor * a.scale, a.factor * a.scale}, walk.own, a.results[0]);
    walk.store(gv, {a.factor, a.factor}, walk.own_values(), a.results[1]);
}
