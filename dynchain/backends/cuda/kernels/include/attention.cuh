// Attention that stores no scores, for Hopper. A block of one warpgroup owns 64 queries or keys of one head, and goes through
// the others in tiles of 64, of which the next is fetched meanwhile. Blocks that share a multiprocessor hide each other's waits.
// Dropout has the mask of layers/dropout.cu. Forward keeps it as bits, since to draw it takes longer than all the rest.
// Parameters: H, the type; STEPS and VALUE_STEPS, the sizes of a key and a value in sixteens; HAS_BIAS; IS_CAUSAL; DROPS;
// TRAINS_BIAS, whether the scores' gradient is stored; HIDDEN, the bias below which a key does not count; IN_FOURS, whether
// the number of keys is a multiple of 4; and for each kernel, the blocks that a multiprocessor is to hold.
// With CHOOSES, a query may see no key, a positive bias b puts -b in its score's place, and such scores and hidden ones get
// no gradient.
#include "hopper.cuh"
#include "philox.cuh"

constexpr int THREADS = 128, KEY_BOXES = (STEPS + 3) / 4, VALUE_BOXES = (VALUE_STEPS + 3) / 4, STAGES = 2;
constexpr int STAGE_BYTES = (KEY_BOXES + VALUE_BOXES + HAS_BIAS) * BOX_BYTES;
constexpr int TOGETHER = 32;  // So many heads take their long walks first, and still have their arrays in the L2 cache.
constexpr float LOG2_E = 1.44269504f, LOWEST = -3e38f;

struct Attention {
    TensorMap q, k, v, bias, y, gy, results[2];
    float *log_totals, *dots;  // For whole tiles of queries: to base 2; and of y and gy, divided by `factor`.
    unsigned* kept;  // For each tile, a word for each query and the first 32 keys; and then for the others.
    const float *after, *from_the_end;  // For each own row, where the others that the bias does not hide end and begin.
    const float* zeros;  // How many of those have a bias of 0.
    const Index *seed, *counter;
    int matrices, heads, group, queries, keys, bias_heads, bias_samples;  // A group of heads shares keys and values.
    int lead;  // If IS_CAUSAL, query i sees the keys up to i + lead.
    unsigned threshold;
    float scale, per_scale, factor;
    int zeroes_blind, zeroes_nan;  // If CHOOSES: whether a query that sees no key gets 0 for NaN, and whether any does.
    int padding[2];
};

template <class T> __device__ inline T across(int lanes, T x, T (*combine)(T, T)) {
    UNROLL for (int step = 1; step < lanes; step *= 2) x = combine(x, __shfl_xor_sync(~0u, x, step));
    return x;
}
__device__ inline float larger(float a, float b) { return fmax(a, b); }
__device__ inline float added(float a, float b) { return a + b; }
__device__ inline int tiles_in(int count) { return (count + BOX - 1) / BOX; }
__device__ inline int own_row(int second) { return threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + 8 * second; }
__device__ inline float cell_in(const Pairs& pairs, int i) {
    PackBits<H, 2> pair;
    pair.word = pairs[i / 2];
    return pair.pack[i % 2];
}

template <int BOXES> __device__ inline void clear_row(Cells (&sums)[BOXES], int row, bool clears) {
    UNROLL for (int i = 0; i < 16 * BOXES; i++) {
        float& sum = sums[i / 16][i % 16 / 2 * 4 + 2 * row + i % 2];
        sum = clears ? 0 : sum;
    }
}

// Clears the bits, since a product with 0 would let NaN through.
__device__ inline void keep_chosen(Pairs& gs, const Pairs& biases) {
    auto is_left_out = [&](int i) { return cell_in(biases, i) < HIDDEN || cell_in(biases, i) > 0; };
    UNROLL for (int i = 0; i < 16; i++) gs[i] &= (is_left_out(2 * i) ? 0 : 0xffffu) | (is_left_out(2 * i + 1) ? 0 : 0xffff0000u);
}

// A block's own rows, and its way through the tiles.
template <bool OWNS_KEYS, bool IS_BACKWARD> struct Walk {
    static constexpr int OWN_BYTES = (KEY_BOXES + IS_BACKWARD * VALUE_BOXES) * BOX_BYTES;
    const Attention& a;
    unsigned own = first_box();
    int own_count = OWNS_KEYS ? a.keys : a.queries, other_count = OWNS_KEYS ? a.queries : a.keys;
    int own_tile, matrix, head, sample, bias_head, bias_sample, first = 0, end = tiles_in(other_count);
    int first_unbiased = 0, end_unbiased = 0;  // Between these tiles all of the bias is 0, as most of a mask's is.

    __device__ Walk(const Attention& a) : a(a) {
        int tiles = tiles_in(own_count), before = blockIdx.x / (TOGETHER * tiles) * TOGETHER;
        int number = blockIdx.x - before * tiles, count = min(TOGETHER, a.matrices - before);
        own_tile = OWNS_KEYS ? number / count : tiles - 1 - number / count;
        matrix = before + number % count, head = matrix % a.heads, sample = matrix / a.heads;
        bias_head = head % a.bias_heads, bias_sample = sample % a.bias_samples;
        if (IS_CAUSAL && OWNS_KEYS) first = max(own_tile * BOX - a.lead, 0) / BOX;
        if (IS_CAUSAL && !OWNS_KEYS) end = min(end, tiles_in((own_tile + 1) * BOX + a.lead));
    }

    __device__ unsigned own_values() const { return own + KEY_BOXES * BOX_BYTES; }
    __device__ unsigned others(int tile) const { return own + OWN_BYTES + unsigned(tile - first) % STAGES * STAGE_BYTES; }
    __device__ unsigned other_values(int tile) const { return others(tile) + KEY_BOXES * BOX_BYTES; }
    __device__ unsigned bias(int tile) const { return other_values(tile) + VALUE_BOXES * BOX_BYTES; }
    __device__ bool has_bias(int tile) const { return HAS_BIAS && (tile < first_unbiased || tile >= end_unbiased); }
    __device__ unsigned barrier(int stage) const { return own + OWN_BYTES + STAGES * STAGE_BYTES + 8 * stage; }
    __device__ unsigned spare() const { return barrier(4); }
    __device__ Index first_query(int tile) const { return (Index(matrix) * tiles_in(a.queries) + tile) * BOX; }
    __device__ unsigned* word(int tile) const {
        return a.kept + 2 * (first_query(OWNS_KEYS ? tile : own_tile) * tiles_in(a.keys) + (OWNS_KEYS ? own_tile : tile) * BOX);
    }

    __device__ void fetch(unsigned to, int boxes, const TensorMap& map, int tile, bool of_keys, unsigned full) const {
        int own_head = of_keys ? head / a.group : head;
        UNROLL for (int i = 0; i < boxes; i++) fetch_box(to + i * BOX_BYTES, map, {i * BOX, tile * BOX, own_head, sample}, full);
    }
    __device__ void send_for(int tile) const {
        if (threadIdx.x || tile >= end) return;
        unsigned full = barrier(unsigned(tile - first) % STAGES);
        announce(full, (KEY_BOXES + VALUE_BOXES + has_bias(tile)) * BOX_BYTES);
        fetch(others(tile), KEY_BOXES, OWNS_KEYS ? a.q : a.k, tile, !OWNS_KEYS, full);
        fetch(other_values(tile), VALUE_BOXES, OWNS_KEYS ? a.gy : a.v, tile, !OWNS_KEYS, full);
        int key = (OWNS_KEYS ? own_tile : tile) * BOX, query = (OWNS_KEYS ? tile : own_tile) * BOX;
        if (has_bias(tile)) fetch_box(bias(tile), a.bias, {key, query, bias_head, bias_sample}, full);
    }

    __device__ void follow_the_bias() {
        auto most = [&](auto of) {
            auto line = [&](int row) { return Index(bias_sample * a.bias_heads + bias_head) * own_count + min(own_tile * BOX + row, own_count - 1); };
            return __shfl_sync(~0u, int(across(32, larger(of(line(threadIdx.x % 32)), of(line(threadIdx.x % 32 + 32))), larger)), 0);
        };
        auto begins = [&](Index line) { return other_count - a.from_the_end[line]; };
        auto ends_unbiased = [&](Index line) { return a.zeros[line] == a.after[line] - begins(line) ? a.after[line] : 0; };
        first = -most([&](Index line) { return -begins(line); }) / BOX;
        end = tiles_in(most([&](Index line) { return a.after[line]; }));
        int unbiased = -most([&](Index line) { return -ends_unbiased(line); });
        first_unbiased = tiles_in(most(begins)), end_unbiased = unbiased == other_count ? end : unbiased / BOX;
    }

    // With y, that lies in the second stage, and the second tile has yet to be sent for.
    __device__ void start(bool with_y = false) {
        if (threadIdx.x <= STAGES) make_barrier(barrier(threadIdx.x));
        __syncthreads();
        wait_for_the_kernel_before();
        if (threadIdx.x == 0) {
            announce(barrier(STAGES), OWN_BYTES + with_y * VALUE_BOXES * BOX_BYTES);
            fetch(others(first + 1), with_y * VALUE_BOXES, a.y, own_tile, false, barrier(STAGES));
            fetch(own, KEY_BOXES, OWNS_KEYS ? a.k : a.q, own_tile, OWNS_KEYS, barrier(STAGES));
            fetch(own_values(), IS_BACKWARD * VALUE_BOXES, OWNS_KEYS ? a.v : a.gy, own_tile, OWNS_KEYS, barrier(STAGES));
        }
        if constexpr (HAS_BIAS) follow_the_bias();
        UNROLL for (int i = 0; i < STAGES - with_y; i++) send_for(first + i);
    }
    __device__ void wait_for_own() const { wait_for(barrier(STAGES), 0); }
    __device__ void enter(int tile) const { wait_for(barrier(unsigned(tile - first) % STAGES), unsigned(tile - first) / STAGES % 2); }
    __device__ void leave(int tile) const { __syncthreads(), send_for(tile + STAGES); }

    // Adds the bias, and hides what lies beyond a query's last key. The scores still have to be multiplied by `to_base_two`.
    __device__ float to_base_two() const { return a.scale * LOG2_E; }
    __device__ void complete(Cells& scores, int tile) const {
        if (has_bias(tile)) {
            Pairs biases;
            load_pairs<OWNS_KEYS>(biases, bias(tile));
            UNROLL for (int i = 0; i < 32; i++) scores[i] = cell_in(biases, i) < HIDDEN ? -INF : fmaf(cell_in(biases, i), a.per_scale, scores[i]);
            UNROLL for (int i = 0; i < 32 && CHOOSES; i++) scores[i] = cell_in(biases, i) > 0 ? -cell_in(biases, i) * a.per_scale : scores[i];
        }
        int left = OWNS_KEYS ? BOX : a.keys - tile * BOX;
        int ahead = IS_CAUSAL ? (OWNS_KEYS ? tile - own_tile : own_tile - tile) * BOX + a.lead : BOX;
        if (left >= BOX && ahead >= BOX - 1) return;
        UNROLL for (int row = 0; row < 2; row++) {
            int edge = (OWNS_KEYS ? own_row(row) - ahead : min(left, own_row(row) + ahead + 1)) - int(threadIdx.x % 4 * 2);
            UNROLL for (int i = 0; i < 16; i++) {
                float& score = scores[i / 2 * 4 + 2 * row + i % 2];
                score = (i / 2 * 8 + i % 2 < edge) != OWNS_KEYS ? score : -INF;
            }
        }
    }

    // The same `gs` for each tile from `begin` to `stop`. It goes through a box of the bias, of which a warp reads its own rows.
    __device__ void store_bias_gradient(const Pairs& gs, int begin, int stop, unsigned box) const {
        store_pairs(box, gs);
        show_stores_to_tma();
        __syncthreads();
        for (int tile = begin; tile < stop && !threadIdx.x; tile++) store_box(box, a.results[1], {tile * BOX, own_tile * BOX, head, sample});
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
    float peaks[] = {LOWEST, LOWEST}, totals[] = {0, 0}, rate = walk.to_base_two();  // The peaks are to base 2.
    walk.wait_for_own();
    _Pragma("unroll 1") for (int tile = walk.first; tile < walk.end; tile++) {
        Cells s;
        walk.enter(tile);
        begin_products(), multiply_rows<STEPS>(s, walk.own, walk.others(tile)), send_products();
        Kept kept(DROPS ? walk.word(tile)[own_word()] = drawn(key, position + tile * BOX, a.threshold) : 0);
        finish_products(s);
        walk.complete(s, tile);
        UNROLL for (int row = 0; row < 2; row++) {
            float peak = -INF;
            UNROLL for (int i = 0; i < 16; i++) peak = larger(peak, s[i / 2 * 4 + 2 * row + i % 2]);
            peak = larger(peaks[row], across(4, peak, larger) * rate);
            float fading = power_of_two(peaks[row] - peak);
            peaks[row] = peak, totals[row] *= fading;
            UNROLL for (int i = 0; i < 16 * VALUE_BOXES; i++) y[i / 16][i % 16 / 2 * 4 + 2 * row + i % 2] *= fading;
        }
        UNROLL for (int i = 0; i < 32; i++) {
            float power = power_of_two(fmaf(s[i], rate, -peaks[i / 2 % 2]));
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
        if (CHOOSES) {
            bool is_blind = a.zeroes_blind && total == 0, is_zeroed = is_blind || (a.zeroes_nan && total != total);
            clear_row(y, row, is_zeroed);
            factors[row] = is_zeroed ? 0 : factors[row], total = is_blind ? INF : total;  // Backward then finds weights of 0.
        }
        if (threadIdx.x % 4 == 0) a.log_totals[walk.first_query(walk.own_tile) + own_row(row)] = peaks[row] + log2(total);
    }
    walk.store(y, factors, walk.others(walk.first), a.results[0]);
}

// Here and below, the gradients of the scores lack `factor * scale` until the end.
KERNEL __launch_bounds__(THREADS, QUERY_BLOCKS) own_attention_gq(const __grid_constant__ Attention a) {
    Walk<false, true> walk{a};
    walk.start(true);
    Index query = walk.first_query(walk.own_tile) + own_row(0);
    float log_totals[] = {a.log_totals[query], a.log_totals[query + 8]}, dots[] = {0, 0}, rate = walk.to_base_two();
    auto word_of = [&](int tile) { return DROPS && tile < walk.end ? walk.word(tile)[own_word()] : 0; };
    unsigned word = word_of(walk.first);
    walk.wait_for_own();
    UNROLL for (int box = 0; box < VALUE_BOXES; box++) {
        Pairs y, gy;
        load_pairs<false>(y, walk.others(walk.first + 1) + box * BOX_BYTES), load_pairs<false>(gy, walk.own_values() + box * BOX_BYTES);
        UNROLL for (int i = 0; i < 32; i++) dots[i / 2 % 2] += cell_in(y, i) * cell_in(gy, i);
    }
    UNROLL for (int row = 0; row < 2; row++) {
        dots[row] = across(4, dots[row], added) / a.factor;
        if (threadIdx.x % 4 == 0) a.dots[query + 8 * row] = dots[row];
    }
    walk.leave(walk.first - 1);
    Cells gq[KEY_BOXES] = {};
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
        Pairs gs, biases = {};
        round_cells(gs, s);
        if (CHOOSES && walk.has_bias(tile)) load_pairs<false>(biases, walk.bias(tile));
        if (TRAINS_BIAS) walk.store_bias_gradient(gs, tile, tile + 1, walk.bias(tile));
        if (CHOOSES && walk.has_bias(tile)) keep_chosen(gs, biases);
        add_products(gq, gs, walk.others(tile));
        finish_all(gq);
        if (TRAINS_BIAS && threadIdx.x == 0) finish_storing();
        walk.leave(tile);
    }
    if (TRAINS_BIAS) walk.store_bias_gradient({}, 0, walk.first, walk.bias(walk.first));
    if (TRAINS_BIAS) walk.store_bias_gradient({}, walk.end, tiles_in(a.keys), walk.bias(walk.first + 1));
    // A query that sees no key has had NaN from beyond the last one.
    UNROLL for (int row = 0; row < 2 && CHOOSES; row++) clear_row(gq, row, log_totals[row] == INF || log_totals[row] == -INF);
    walk.store(gq, {a.factor * a.scale, a.factor * a.scale}, walk.own, a.results[0]);
}

// Its tiles are transposed. What belongs to their queries is loaded a tile ahead, and then shared out.
KERNEL __launch_bounds__(THREADS, KEY_BLOCKS) own_attention_gk_gv(const __grid_constant__ Attention a) {
    Walk<true, true> walk{a};
    walk.start();
    auto numbers = reinterpret_cast<Pack<float, 2>*>(in_memory(walk.spare()));  // The tile's log_totals, and then its dots.
    float number = 0, rate = walk.to_base_two();
    Pack<unsigned, 2> words = {};
    auto send_for_numbers = [&](int tile) {
        if (tile >= walk.end) return;
        number = *((threadIdx.x < BOX ? a.log_totals : a.dots) + walk.first_query(tile) + threadIdx.x % BOX);
        if (DROPS) words = reinterpret_cast<Pack<unsigned, 2>*>(walk.word(tile))[threadIdx.x / 64 * 32 + threadIdx.x % 32];
    };
    send_for_numbers(walk.first);
    Cells gk[KEY_BOXES] = {}, gv[VALUE_BOXES] = {};
    walk.wait_for_own();
    _Pragma("unroll 1") for (int tile = walk.first; tile < walk.end; tile++) {
        Cells s, g;
        walk.enter(tile);
        begin_products(), multiply_rows<STEPS>(s, walk.own, walk.others(tile)), send_products();
        multiply_rows<VALUE_STEPS>(g, walk.own_values(), walk.other_values(tile)), send_products();
        numbers[threadIdx.x / 2][threadIdx.x % 2] = number;
        int upper = threadIdx.x / 32 % 2 * 16;
        unsigned of_two = (words[0] >> upper & 0xffff) | words[1] >> upper << 16;  // Two queries' bits for the warp's keys.
        send_for_numbers(tile + 1), __syncthreads();
        finish_products<1>(s);
        walk.complete(s, tile);
        UNROLL for (int i = 0; i < 32; i++) s[i] = power_of_two(fmaf(s[i], rate, -numbers[i / 4 * 4 + threadIdx.x % 4][i % 2]));
        finish_products(g);
        UNROLL for (int first = 0; first < 32; first += 4) {
            unsigned kept = DROPS ? __shfl_sync(~0u, of_two, first + threadIdx.x % 4) >> threadIdx.x % 32 / 4 : ~0u;
            UNROLL for (int i = first; i < first + 4; i++) {
                bool is_kept = kept & 1u << i % 2 * 16 + i / 2 % 2 * 8;
                g[i] = s[i] * ((is_kept ? g[i] : 0) - numbers[32 + first + threadIdx.x % 4][i % 2]), s[i] = is_kept ? s[i] : 0;
            }
        }
        if (CHOOSES && a.zeroes_nan) {
            UNROLL for (int i = 0; i < 32; i++) s[i] = s[i] == s[i] ? s[i] : 0;
        }
        Pairs weights, gs;
        round_cells(weights, s), round_cells(gs, g);
        if (CHOOSES && walk.has_bias(tile)) {
            Pairs biases;
            load_pairs<true>(biases, walk.bias(tile)), keep_chosen(gs, biases);
        }
        add_products(gv, weights, walk.other_values(tile)), add_products(gk, gs, walk.others(tile));
        finish_all(gv), finish_all(gk);
        walk.leave(tile);
    }
    walk.store(gk, {a.factor * a.scale, a.factor * a.scale}, walk.own, a.results[0]);
    walk.store(gv, {a.factor, a.factor}, walk.own_values(), a.results[1]);
}
