// A matrix product whose time is mostly latency or traffic, in tiles of DOWN x ACROSS squares of 32. The warps that
// have one square share its inner axis out, so that a small result still fills the card.
// Parameters: H, the operands' type; ON_TENSOR_CORES; DOWN and ACROSS; PIECES, the equal parts of a row of which a tile has the same
// columns; STAGES, for operands; RESIDENT, the blocks to a multiprocessor; and for a and b, whether each is dense along the inner axis, and comes in aligned runs.
#include "mma.cuh"

constexpr int WARPS = 8, SIDE = 32, SQUARES = DOWN * ACROSS, SHARES = WARPS / SQUARES;
constexpr int SPAN = 16 / sizeof(H), STEP = 4 * SPAN, DEPTH = SHARES * STEP;  // Of a run, a warp's turn, and a stage.
constexpr int STAGE = (DOWN + ACROSS) * SIDE * DEPTH, PIECE = ACROSS * SIDE / (PIECES == 3 ? 4 : PIECES);

struct Matrices {
    const H *a, *b;
    Index a_step, b_step, rows, inner, columns;  // The columns are those of one piece.
    Index height;  // Of a tile. It leaves rows of its squares out if that gives more blocks something to do.
};

// Copies N cells, or writes zeros, by the time that the stage is waited for.
template <int N> __device__ __forceinline__ void send_for(H* to, const H* from, bool exists) {
#ifdef __CUDACC__
#define COPY(kind) \
    asm volatile("{ .reg .pred p; setp.eq.b32 p, %3, 0; cp.async." kind ".shared.global [%0], [%1], %2, p; }" \
                 ::"r"(unsigned(__cvta_generic_to_shared(to))), "l"(from), "n"(N * sizeof(H)), "r"(int(exists)) : "memory")
    if constexpr (N == SPAN) COPY("cg");
    else if constexpr (sizeof(H) == 4) COPY("ca");
    else
#endif
    UNROLL for (int i = 0; i < N; i++) to[i] = exists ? from[i] : H(0.0f);
}

// A tile's LINES rows of a, or columns of b, which come in PARTS runs of PART. In a stage they lie as in the matrix.
template <int LINES, int PARTS, int PART, bool ALONG_K, bool IS_ALIGNED> struct Operand {
    static constexpr int WIDTH = ALONG_K ? DEPTH : LINES, RUNS = LINES * DEPTH / SPAN, TURNS = (RUNS + THREADS - 1) / THREADS;
    const H* matrix;
    int step, lines_left, spare;
    // Of the runs that this thread copies: where each goes, where it starts, and the inner cells from there on. Zeros
    // fill a warp's last turn, by `spare` cells. Lines that do not exist are left as they are, and so are their results.
    int target[TURNS], source[TURNS], left[TURNS];

    // Runs are shuffled so that a warp's loads do not share banks.
    static __device__ int at(int row, int column) { return row * WIDTH + column ^ (ALONG_K ? row / 4 % 2 * 4 : row / SPAN % 4 * 2) * SPAN; }

    __device__ __forceinline__ Operand(const H* matrix, int step, int first, int length, int inner)
        : matrix(matrix), step(step), spare(-inner & STEP - 1) {
        UNROLL for (int turn = 0; turn < TURNS; turn++) {
            unsigned run = (turn * THREADS + threadIdx.x) % RUNS;
            int row = run / (WIDTH / SPAN), column = run % (WIDTH / SPAN) * SPAN;
            int own = ALONG_K ? row : column, k = ALONG_K ? column : row, line = own / PART * length + first + own % PART;
            lines_left = own / PART < PARTS ? length - first - own % PART : 0;
            target[turn] = at(row, column), left[turn] = lines_left > 0 ? inner - k : -STEP;
            source[turn] = ALONG_K ? line * step + k : k * step + line;
        }
    }

    __device__ __forceinline__ void fetch(H* stage, int k) const {
        const H* start = matrix + (ALONG_K ? k : k * step);
        UNROLL for (int turn = 0; turn < TURNS; turn++) {
            if ((RUNS < THREADS && threadIdx.x >= RUNS) || k - spare >= left[turn]) continue;
            if constexpr (IS_ALIGNED) send_for<SPAN>(stage + target[turn], start + source[turn], k < left[turn]);
            UNROLL for (int i = 0; i < SPAN && !IS_ALIGNED; i++)
                send_for<1>(stage + target[turn] + i, start + source[turn] + i, ALONG_K ? k + i < left[turn] : k < left[turn] && i < lines_left);
        }
    }

    // A run of each of four neighbouring lines.
    static __device__ __forceinline__ Pack<Run, 4> runs(const H* stage, int line, int k) {
        constexpr int LOADS = ALONG_K ? 4 : SPAN;
        PackBits<H, ALONG_K ? SPAN : 4> held[LOADS];
        UNROLL for (int i = 0; i < LOADS; i++)
            held[i].word = *reinterpret_cast<const decltype(held[i].word)*>(stage + (ALONG_K ? at(line + i, k) : at(k + i, line)));
        Pack<Run, 4> found;
        UNROLL for (int i = 0; i < 4; i++) {
            union { Pack<H, SPAN> cells; Run words; } run;
            UNROLL for (int j = 0; j < SPAN; j++) run.cells[j] = ALONG_K ? held[i].pack[j] : held[j].pack[i];
            found[i] = run.words;
        }
        return found;
    }
};

// Each warp's sums, with rows shuffled so that neither their stores nor the loads of a few columns share banks.
struct Tile {
    float* sums;

    __device__ float* at(int warp, int row, int column) const {
        return sums + (warp * SIDE + row) * SIDE + (column ^ (row / 4 % 2 + row % 4 * 2) * 4);
    }

    template <int N> __device__ Pack<float, N> cells(unsigned row, unsigned column) const {
        int square = row / SIDE * ACROSS + column / SIDE;
        Pack<float, N> total = load<N>(at(square, row % SIDE, column % SIDE));
        UNROLL for (int share = 1; share < SHARES; share++) {
            Pack<float, N> part = load<N>(at(share * SQUARES + square, row % SIDE, column % SIDE));
            UNROLL for (int i = 0; i < N; i++) total[i] += part[i];
        }
        return total;
    }
};

#ifdef __CUDACC__
extern __shared__ Run stages[];
__device__ inline void close_stage() { asm volatile("cp.async.commit_group;" ::: "memory"); }
__device__ inline void wait_for_stage() { asm volatile("cp.async.wait_group %0;" ::"n"(STAGES - 2) : "memory"); }
#else
static Run stages[STAGES * STAGE / SPAN > 2048 ? STAGES * STAGE / SPAN : 2048];
inline void close_stage() {}
inline void wait_for_stage() {}
#endif

// All of the block's threads make it, which sends for the first operands, and then call `multiply`.
struct SmallProduct {
    Operand<DOWN * SIDE, 1, DOWN * SIDE, A_ALONG_K, A_IS_ALIGNED> a;
    Operand<ACROSS * SIDE, PIECES, PIECE, B_ALONG_K, B_IS_ALIGNED> b;
    int inner;

    __device__ __forceinline__ SmallProduct(const Matrices& m, int chunk, int tile)
        : a(m.a, m.a_step, chunk * int(m.height), min(int(m.rows), (chunk + 1) * int(m.height)), m.inner),
          b(m.b, m.b_step, tile * PIECE, m.columns, m.inner), inner(m.inner) {
        wait_for_the_kernel_before();
        _Pragma("unroll 1") for (int slot = 0; slot < STAGES - 1; slot++) fetch(slot, slot * DEPTH);
    }

    static __device__ H* of_a(int slot) { return reinterpret_cast<H*>(stages) + slot * STAGE; }
    static __device__ H* of_b(int slot) { return of_a(slot) + DOWN * SIDE * DEPTH; }

    __device__ __forceinline__ void fetch(int slot, int k) const {
        if (k < inner) a.fetch(of_a(slot), k), b.fetch(of_b(slot), k);
        close_stage();
    }

    // Of its warp's square, a thread has four rows by eight columns: [row / 2][column % 4][row % 2 * 2 + column / 4].
    using Sums = float[2][4][4];
    const unsigned warp = threadIdx.x / 32, group = threadIdx.x % 32 / 4, member = threadIdx.x % 4;
    const int row = warp % SQUARES / ACROSS * SIDE + 4 * group, column = warp % ACROSS * SIDE, first = warp / SQUARES * STEP;

    struct Runs { Pack<Run, 4> rows, columns; };

    static __device__ __forceinline__ Runs rounded(Runs x) {
        UNROLL for (int i = 0; i < 4; i++) x.rows[i] = rounded_for_mma<H>(x.rows[i]), x.columns[i] = rounded_for_mma<H>(x.columns[i]);
        return x;
    }

    static __device__ __forceinline__ void add_by_mma(Sums& c, const Runs& x) {
        UNROLL for (int i = 0; i < 16; i++) {
            int word = i / 8 * 2, pair = i / 4 % 2;
            const Run &low = x.rows[2 * pair], &high = x.rows[2 * pair + 1], &other = x.columns[i % 4];
            mma<H>(c[pair][i % 4], low[word], high[word], low[word + 1], high[word + 1], other[word], other[word + 1]);
        }
    }

    // In float32. Neighbours start at different runs, which lie in different banks.
    __device__ __forceinline__ void add_exactly(Sums& c, int slot) const {
        UNROLL for (int turn = 0; turn < 4; turn++) {
            int k = first + (member ^ turn) * SPAN;
            auto rows = a.runs(of_a(slot), row, k);
            UNROLL for (int half = 0; half < 2; half++) {
                auto columns = b.runs(of_b(slot), column + 8 * member + 4 * half, k);
                UNROLL for (int n = 0; n < 64; n++) {
                    int word = n / 16, i = n / 4 % 4, j = n % 4;
                    c[i / 2][j][i % 2 * 2 + half] += __uint_as_float(rows[i][word]) * __uint_as_float(columns[j][word]);
                }
            }
        }
    }

    __device__ __forceinline__ Tile multiply() const {
        // A block that has the registers multiplies each stage while it reads the next.
        constexpr bool IS_LATE = ON_TENSOR_CORES && RESIDENT == 1;
        Sums c = {};
        Runs earlier = {};
        _Pragma("unroll 1") for (int k = 0, slot = 0, last = STAGES - 1; k < inner; k += DEPTH, last = slot, slot = slot + 1 < STAGES ? slot + 1 : 0) {
            wait_for_stage();
            __syncthreads();
            // A warp stands still until its copies are under way. So where all multiply one square, half do that first.
            if (SQUARES > 1) fetch(last, k + (STAGES - 1) * DEPTH);
            Runs now;
            if (int own = first + member * SPAN; ON_TENSOR_CORES) now = {a.runs(of_a(slot), row, own), b.runs(of_b(slot), column + 4 * group, own)};
            if (SQUARES == 1 && warp < WARPS / 2) fetch(last, k + (STAGES - 1) * DEPTH);
            if (IS_LATE ? k : k + first < inner) ON_TENSOR_CORES ? add_by_mma(c, IS_LATE ? earlier : rounded(now)) : add_exactly(c, slot);
            if (SQUARES == 1 && warp >= WARPS / 2) fetch(last, k + (STAGES - 1) * DEPTH);
            if (IS_LATE) earlier = rounded(now);
        }
        if (IS_LATE && (inner - 1) / DEPTH * DEPTH + first < inner) add_by_mma(c, earlier);
        __syncthreads();
        let_the_next_kernel_in();
        Tile product{reinterpret_cast<float*>(stages)};
        UNROLL for (int i = 0; i < 8; i++) {
            auto& sums = c[i / 4];
            Pack<float, 4> four = {{sums[0][i % 4], sums[1][i % 4], sums[2][i % 4], sums[3][i % 4]}};
            store(product.at(warp, 4 * group + i / 2, 8 * member + i % 2 * 4), four);
        }
        __syncthreads();
        return product;
    }
};

// The same for two rows of at most 16 columns, as a classifier has, from aligned operands that are dense along the inner
// axis. Squares would be mostly empty. Here the threads share that axis out, and wait for memory once.
struct ThinProduct {
    static constexpr int ROWS = 2, COLUMNS = 16;
    const H *a, *b;
    int a_step, b_step, rows, inner, columns;

    __device__ __forceinline__ ThinProduct(const Matrices& m, int chunk, int tile)
        : a(m.a + chunk * ROWS * m.a_step), b(m.b), a_step(m.a_step), b_step(m.b_step), rows(m.rows - chunk * ROWS),
          inner(m.inner), columns(m.columns) {
        wait_for_the_kernel_before();
    }

    __device__ __forceinline__ Tile multiply() const {
        float sums[ROWS * COLUMNS] = {};
        _Pragma("unroll 1") for (int k = threadIdx.x * SPAN; k < inner; k += THREADS * SPAN) {
            PackBits<H, SPAN> of_a[ROWS] = {}, of_b[COLUMNS] = {};
            using Whole = const decltype(of_a->word);
            UNROLL for (int i = 0; i < ROWS; i++)
                if (i < rows) of_a[i].word = *reinterpret_cast<Whole*>(a + i * a_step + k);
            UNROLL for (int i = 0; i < COLUMNS; i++)
                if (i < columns) of_b[i].word = *reinterpret_cast<Whole*>(b + i * b_step + k);
            UNROLL for (int i = 0; i < ROWS * COLUMNS; i++) {
                UNROLL for (int j = 0; j < SPAN; j++) sums[i] += float(of_a[i / COLUMNS].pack[j]) * float(of_b[i % COLUMNS].pack[j]);
            }
        }
        let_the_next_kernel_in();
        // At each step a thread keeps half of its sums and trades the others, until the n-th of a warp has the n-th.
        int lane = threadIdx.x % 32;
        UNROLL for (int half = 16; half > 0; half /= 2) {
            UNROLL for (int i = 0; i < 16; i++) {
                if (i >= half) continue;
                float kept = lane & half ? sums[i + half] : sums[i], traded = lane & half ? sums[i] : sums[i + half];
                sums[i] = kept + __shfl_xor_sync(0xffffffffu, traded, half);
            }
        }
        Tile product{reinterpret_cast<float*>(stages)};
        *product.at(threadIdx.x / 32, lane / COLUMNS, lane % COLUMNS) = sums[0];
        __syncthreads();
        return product;
    }
};
