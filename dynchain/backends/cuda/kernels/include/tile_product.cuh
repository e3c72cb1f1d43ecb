// A matrix product in half precision for Hopper, in tiles of 128 x WIDTH. Blocks stay resident and take jobs, which are
// runs of tiles down a column. They come in pairs that have the same columns and share their loads of b.
// In a block, two warpgroups multiply and leave the rounded tile in shared memory, where THREADS more finish it while the
// next is multiplied. A multiplying warp also fetches the operands: beside a fourth warpgroup, the assembler would not
// give one wgmma the registers for 256 columns.
// With a prologue, SOURCES arrays are fetched in place of a, and each multiplying warpgroup first makes its rows from them.
// Parameters: H, the type; WIDTH; PIECES, the equal parts of a row of which a tile has the same columns; STAGES, for
// operands; A_ALONG_K and B_ALONG_K, whether each is dense along the inner axis; HAS_BIAS; HAS_PROLOGUE; SOURCES;
// THREADS; and WGMMA.
#include "hopper.cuh"

constexpr int ROWS = 128, BOXES = WIDTH / BOX, PAIR = 2, ALL_THREADS = THREADS + 2 * 128;
constexpr int AT_ONCE = WIDTH == 256 ? 2 : 4;  // The rows of a prologue that a thread has registers for.
constexpr int BAND = 8;  // So many pairs' rows go across together, which keeps both operands in the L2 cache.

struct Matrices {
    TensorMap a[SOURCES + HAS_PROLOGUE], b;  // Of square boxes. After the sources comes what is made of them.
    const H* bias;
    Index inner, columns, run, down, across;  // The columns are those of one piece; `down` counts pairs of jobs.
    Index padding[2];

    __device__ int count() const { return down * across; }
    // The place of this block's job in the n-th pair.
    __device__ void find(int n, int& chunk, int& tile) const {
        int band = n / (BAND * int(across)) * BAND, height = min(BAND, int(down) - band);
        n -= band * int(across);
        chunk = (band + n % height) * PAIR + blockIdx.x % PAIR, tile = n / height;
    }
    __device__ int first_column(int tile, int box) const {
        constexpr int EACH_PIECE = BOXES / PIECES;
        return box / EACH_PIECE * int(columns) + (tile * EACH_PIECE + box % EACH_PIECE) * BOX;
    }
};

#define EACH_JOB(n) for (int n = blockIdx.x / PAIR; n < m.count(); n += gridDim.x / PAIR)

// Where a tile's eight cells lie. Rows are shuffled so that neither a row's nor a column's accesses share banks.
__device__ inline int cell_at(int row, int vector) { return row * WIDTH + (vector ^ row % 8) * 8; }

#ifdef __CUDACC__
#undef KERNEL
#define KERNEL extern "C" __global__ void __cluster_dims__(2, 1, 1)

enum NamedBarrier { FINISHERS = 1, TILE_FULL, TILE_FREE, MADE = TILE_FREE + 2 };  // The last two have one for each multiplying warpgroup.
__device__ inline void meet(int name, int count) { asm volatile("bar.sync %0, %1;" ::"r"(name), "r"(count) : "memory"); }
__device__ inline void pass(int name, int count) { asm volatile("bar.arrive %0, %1;" ::"r"(name), "r"(count) : "memory"); }
#define TOGETHER() meet(FINISHERS, THREADS)

// The finishing threads' side of the tile in shared memory.
struct Tile {
    const H* cells;
    __device__ void prefetch(const void* at) const { asm volatile("prefetch.global.L2 [%0];" ::"l"(at)); }
    __device__ void wait() const { meet(TILE_FULL, THREADS + 256); }
    __device__ void release() const { pass(TILE_FREE, THREADS + 128), pass(TILE_FREE + 1, THREADS + 128); }

    // For a result too large for the cache, which would only push the operands out of it.
    template <class T, class V> __device__ void stream(T* to, const Pack<V, 8>& values) const {
        PackBits<T, 8> raw;
        store(raw.pack.at, values);
        UNROLL for (int i = 0; i < sizeof(T) / 2; i++) {
            uint4 word = reinterpret_cast<const uint4*>(&raw)[i];
            asm volatile("st.global.cs.v4.b32 [%0], {%1, %2, %3, %4};"
                         ::"l"(reinterpret_cast<uint4*>(to) + i), "r"(word.x), "r"(word.y), "r"(word.z), "r"(word.w));
        }
    }
};

// The operands' stages, as addresses in shared memory, and one thread's way round them.
constexpr int OF_B = 2 * SOURCES, STAGE_BYTES = (OF_B + BOXES) * BOX_BYTES, TILE_BYTES = ROWS * WIDTH * 2;
struct Ring {
    unsigned start;
    int stage = 0, lap = 0;
    __device__ unsigned tile() const { return start + STAGES * STAGE_BYTES; }
    __device__ unsigned box(int i) const { return start + stage * STAGE_BYTES + i * BOX_BYTES; }
    __device__ unsigned full() const { return tile() + TILE_BYTES + stage * 16; }
    __device__ unsigned empty() const { return full() + 8; }
    __device__ void advance() {
        if (++stage == STAGES) stage = 0, lap ^= 1;
    }
};

__device__ inline bool is_elected() {
    int elected;
    asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }" : "=r"(elected));
    return elected;
}

template <bool ALONG_K, bool FOR_BOTH>
__device__ inline void fetch_box(unsigned to, const TensorMap* map, int outer, int k, unsigned barrier) {
    int x = ALONG_K ? k : outer, y = ALONG_K ? outer : k;
#define TMA "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
    if constexpr (FOR_BOTH)
        asm volatile(TMA ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;"
                     ::"r"(to), "l"(map), "r"(x), "r"(y), "r"(barrier), "h"((unsigned short)3) : "memory");
    else asm volatile(TMA " [%0], [%1, {%2, %3}], [%4];" ::"r"(to), "l"(map), "r"(x), "r"(y), "r"(barrier) : "memory");
}

// Goes through the block's operands, ahead of the products.
struct Fetcher {
    Ring ring;
    int n = blockIdx.x / PAIR, k = 0, left = 0, row, tile;

    // Waits until both blocks are done with the next stage, and fills it if anything is left.
    __device__ __forceinline__ void next(const Matrices& m) {
        wait_for(ring.empty(), ring.lap ^ 1);
        if (n < m.count()) {
            if (left == 0) m.find(n, row, tile), left = m.run, row *= left * ROWS;
            if (is_elected()) {
                announce(ring.full(), STAGE_BYTES);
                UNROLL for (int i = 0; i < OF_B; i++) fetch_box<A_ALONG_K, false>(ring.box(i), &m.a[i / 2], row + i % 2 * BOX, k, ring.full());
                UNROLL for (int first = 0; first < BOXES; first += PAIR)
                    if (int i = first + blockIdx.x % PAIR; i < BOXES)
                        fetch_box<B_ALONG_K, true>(ring.box(OF_B + i), &m.b, m.first_column(tile, i), k, ring.full());
            }
            __syncwarp();
            if ((k += BOX) >= int(m.inner)) k = 0, row += ROWS, n += --left ? 0 : gridDim.x / PAIR;
        }
        ring.advance();
    }
};

__device__ inline void free_in_both_blocks(unsigned barrier) {
    if (threadIdx.x % 32 < PAIR)
        asm volatile("{ .reg .b32 there; mapa.shared::cluster.u32 there, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [there]; }"
                     ::"r"(barrier), "r"(threadIdx.x % 32) : "memory");
}

// Once the stage is full, a warpgroup turns its sources into its box of a, and has TMA store that. The threads' own
// stores would hold up the fence. Columns beyond the matrix stay zeros.
template <class Begin>
__device__ __forceinline__ void make_box(const Matrices& m, const Ring& ring, int half, int first_row, int k, Begin begin) {
    int row = threadIdx.x % 128 / 16, column = threadIdx.x % 16 * 4;
    H* cells = reinterpret_cast<H*>(in_memory(ring.box(half))) + row * BOX + (column ^ row * 8);
    begin(min(k + column, int(m.inner) - 4), [&](auto send_for, auto apply) {
        wait_for(ring.full(), ring.lap);
        UNROLL for (int first = 0; first < BOX && k + column < int(m.inner); first += 8 * AT_ONCE) {
            Pack<float, 4> values[AT_ONCE][SOURCES];
            UNROLL for (int i = 0; i < AT_ONCE; i++) {
                UNROLL for (int j = 0; j < SOURCES; j++) values[i][j] = load<4>(cells + (first + 8 * i + j * ROWS) * BOX);
            }
            UNROLL for (int i = 0; i < AT_ONCE; i++) apply(0, send_for(0), values[i]), store(cells + (first + 8 * i) * BOX, values[i][0]);
        }
    });
    show_stores_to_tma();
    meet(MADE + half, 128);
    if (threadIdx.x % 128 == 0)
        asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3]; cp.async.bulk.commit_group;"
                     ::"l"(&m.a[SOURCES]), "r"(k), "r"(first_row + half * BOX), "r"(ring.box(half)) : "memory");
    __syncwarp();
}

// A warpgroup has 64 rows. Of each eight columns, a thread has two, in two rows that are eight apart.
template <class Begin> __device__ __forceinline__ void multiply_tiles(const Matrices& m, Ring ring, int half, Begin begin) {
    float d[WIDTH / 2];
    unsigned biases[BOXES];  // The warp's lanes share them out.
    Fetcher fetcher{ring};
    bool fetches = __shfl_sync(~0u, threadIdx.x / 32, 0) == ALL_THREADS / 32 - 1;
    // A prologue's stages are few, and memory sets its pace. So each is freed at once, and not during the next product.
    for (int i = !HAS_PROLOGUE; fetches && i < STAGES; i++) fetcher.next(m);
    EACH_JOB(n) for (int nth = 0; nth < int(m.run); nth++) {
        int lane = threadIdx.x % 32, chunk, tile;
        if (HAS_PROLOGUE || (HAS_BIAS && nth == 0)) m.find(n, chunk, tile);
        if (HAS_BIAS && nth == 0) {
            int vector = lane / 4 * BOXES, column = m.first_column(tile, vector / 8) + vector % 8 * 8 + lane % 4 * 2;
            UNROLL for (int i = 0; i < BOXES; i++)
                biases[i] = *reinterpret_cast<const unsigned*>(m.bias + min(column + 8 * i, PIECES * int(m.columns) - 2));
        }
        unsigned before = 0;
        _Pragma("unroll 1") for (int k = 0; k < int(m.inner); k += BOX, ring.advance()) {
            if constexpr (HAS_PROLOGUE) make_box(m, ring, half, (chunk * int(m.run) + nth) * ROWS, k, begin);
            else wait_for(ring.full(), ring.lap);
            begin_products();
            UNROLL for (int step = 0; step < 4; step++)
                WGMMA(d, operand<A_ALONG_K>(ring.box(half), step), operand<B_ALONG_K>(ring.box(OF_B), step), step ? 1 : k);
            asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned %0;" ::"n"(int(!HAS_PROLOGUE)) : "memory");
            if (HAS_PROLOGUE) asm volatile("cp.async.bulk.wait_group.read 0; bar.warp.sync 0xffffffff;" ::: "memory");
            if (k || HAS_PROLOGUE) free_in_both_blocks(HAS_PROLOGUE ? ring.empty() : before);
            before = ring.empty();
            if (fetches) fetcher.next(m);
        }
        asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
        UNROLL for (int i = 0; i < WIDTH / 2; i++) asm volatile("" : "+f"(d[i])::"memory");
        if (!HAS_PROLOGUE) free_in_both_blocks(before);

        meet(TILE_FREE + half, THREADS + 128);
        int row = half * 64 + threadIdx.x % 128 / 32 * 16 + lane % 16;
        unsigned first = ring.tile() + 2 * cell_at(row, lane / 16);
        UNROLL for (int vector = 0; vector < WIDTH / 8; vector += 2) {
            unsigned pairs[4];
            UNROLL for (int v = vector; v < vector + 2; v++) {
                PackBits<H, 2> bias;
                if constexpr (HAS_BIAS) bias.word = __shfl_sync(~0u, biases[v % BOXES], v / BOXES * 4 + lane % 4);
                auto cell = [&](int i) { return HAS_BIAS ? d[4 * v + i] + float(bias.pack[i % 2]) : d[4 * v + i]; };
                UNROLL for (int i = 0; i < 2; i++) pairs[v % 2 * 2 + i] = rounded_pair(cell(2 * i), cell(2 * i + 1));
            }
            asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                         ::"r"((first ^ vector % 8 * 16) + vector / 8 * 128), "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3]) : "memory");
        }
        pass(TILE_FULL, THREADS + 256);
    }
    meet(TILE_FREE + half, THREADS + 128);
    if (fetches && !HAS_PROLOGUE) fetcher.next(m);  // The block must outlive the other one's last word to its barriers.
}

// The first THREADS threads call `finish(Tile, chunk, tile)` for each of the block's jobs. `begin(column, run)` is a
// prologue's `work`, as codegen/slots.py writes it.
template <class Begin, class Finish> __device__ __forceinline__ void tile_product(const Matrices& m, Begin begin, Finish finish) {
    Ring ring{first_box()};
    if (Ring own{ring.start, int(threadIdx.x)}; own.stage < STAGES) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], 1; mbarrier.init.shared::cta.b64 [%1], %2;"
                     "fence.mbarrier_init.release.cluster;" ::"r"(own.full()), "r"(own.empty()), "n"(8 * PAIR) : "memory");
    }
    __syncthreads();
    asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
    wait_for_the_kernel_before();
    int half = __shfl_sync(~0u, int(threadIdx.x / 128), 0) - THREADS / 128;
    if (half >= 0) return multiply_tiles(m, ring, half, begin);
    Tile product{reinterpret_cast<const H*>(in_memory(ring.tile()))};
    product.release();
    EACH_JOB(n) {
        int chunk, tile;
        m.find(n, chunk, tile);
        finish(product, chunk, tile);
    }
}
#endif
