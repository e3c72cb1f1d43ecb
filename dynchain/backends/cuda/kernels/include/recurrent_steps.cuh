// Steps of a recurrent layer in one cooperative launch: each is the state's product on tensor cores, then the cell.
// A block takes UNITS hidden units, whose weights it keeps in shared memory, of 8 sequences at a time.
// Parameters: W, the type of the product's operands; WARPS, which share its inner axis out; BANDS, of 16 rows of
// weights; GATES; ARRAYS, the cell's operands and results; MOST_STEPS; HELD, the turns of weights that have room;
// and HOLDS_ALL, whether those are sure to be all.
#include "mma.cuh"

constexpr int THREADS = WARPS * 32, SPAN = 16 / sizeof(W), TURN = WARPS * 4 * SPAN;
constexpr int LINES = 16 * BANDS, UNITS = LINES / GATES, COLUMNS = 8, AHEAD = BANDS > 1 ? 6 : 12;

// A packed array has rows for every step, and a state only one for each sequence.
struct Matrix { void* cells; Index pitch, is_packed; };
struct Rows { int start, count; };
struct Job {
    const W* weights;
    W *x, *other_x;  // Without the other, x is packed, and a step multiplies the rows of the step before.
    unsigned* arrivals;
    Index pitch, length, hidden, steps;
    Matrix at[ARRAYS];
    Rows rows[MOST_STEPS + 1];  // From those of the step before the first.
};

#ifdef __CUDACC__
extern __shared__ Run held[][2 * BANDS][THREADS];
__device__ inline void arrive(unsigned* arrivals) { asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(arrivals) : "memory"); }
__device__ inline unsigned count_of(const unsigned* arrivals) {
    unsigned count;
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(count) : "l"(arrivals) : "memory");
    return count;
}
#else
static Run held[HELD + 1][2 * BANDS][THREADS];
inline void arrive(unsigned* arrivals) { ++*arrivals; }
inline unsigned count_of(const unsigned* arrivals) { return *arrivals; }
#endif

__device__ __forceinline__ Run run_at(const W* row, int turn, int length) {
    int at = turn * TURN + (threadIdx.x / 32 * 4 + threadIdx.x % 4) * SPAN;
    PackBits<unsigned, 4> run = {};
    if (row && at < length) run.word = *reinterpret_cast<const decltype(run.word)*>(row + at);
    return run.pack;
}

// The product of one block's lines of weights. Each thread reads only what it has itself put into shared memory.
struct ThinProduct {
    const W* lines[2 * BANDS];
    int length, turns, kept = 0;

    __device__ __forceinline__ ThinProduct(const Job& job, int first_unit) : length(job.length), turns((length + TURN - 1) / TURN) {
        UNROLL for (int i = 0; i < 2 * BANDS; i++) {
            int line = i * 8 + threadIdx.x % 32 / 4, unit = first_unit + line % UNITS;
            lines[i] = line < GATES * UNITS && unit < job.hidden ? job.weights + (line / UNITS * job.hidden + unit) * length : nullptr;
        }
    }

    __device__ __forceinline__ void keep_weights() {
        _Pragma("unroll 1") for (int turn = 0; turn < min(turns, HELD); turn++) {
            Run runs[2 * BANDS];
            UNROLL for (int i = 0; i < 2 * BANDS; i++) runs[i] = run_at(lines[i], turn, length);
            UNROLL for (int i = 0; i < 2 * BANDS; i++) held[turn][i][threadIdx.x] = rounded_for_mma<W>(runs[i]);
        }
    }

    static __device__ __forceinline__ void add(float (&c)[4], Run low, Run high, Run x) {
        UNROLL for (int i = 0; i < 4; i += 2) mma<W>(c, low[i], high[i], low[i + 1], high[i + 1], x[i], x[i + 1]);
    }

    // `x` is this thread's aligned row of the 8, or null. Leaves each warp's share in `sums`.
    __device__ __forceinline__ void multiply(float (&sums)[WARPS][COLUMNS][LINES + 4], const W* x) const {
        float c[BANDS][4] = {};
        _Pragma("unroll 1") for (int first = 0; first < kept; first += AHEAD) {
            Run runs[AHEAD];
            UNROLL for (int k = 0; k < AHEAD; k++) runs[k] = run_at(x, first + k, length);
            UNROLL for (int k = 0; k < AHEAD; k++) {
                if (first + k >= kept) break;
                auto& weights = held[first + k];
                UNROLL for (int i = 0; i < BANDS; i++)
                    add(c[i], weights[2 * i][threadIdx.x], weights[2 * i + 1][threadIdx.x], rounded_for_mma<W>(runs[k]));
            }
        }
        constexpr int AT_ONCE = 4 / BANDS;
        _Pragma("unroll 1") for (int first = kept; !HOLDS_ALL && first < turns; first += AT_ONCE) {
            Run runs[AT_ONCE][2 * BANDS + 1];
            UNROLL for (int k = 0; k < AT_ONCE; k++) {
                UNROLL for (int i = 0; i <= 2 * BANDS; i++) runs[k][i] = run_at(i ? lines[i - 1] : x, first + k, length);
            }
            UNROLL for (auto& each : runs) {
                UNROLL for (Run& run : each) run = rounded_for_mma<W>(run);
                UNROLL for (int i = 0; i < BANDS; i++) add(c[i], each[2 * i + 1], each[2 * i + 2], each[0]);
            }
        }
        UNROLL for (int i = 0; i < BANDS * 4; i++)
            sums[threadIdx.x / 32][threadIdx.x % 4 * 2 + i % 2][i / 2 * 8 + threadIdx.x % 32 / 4] = c[i / 4][i % 4];
        __syncthreads();
    }
};

// One unit of one sequence at one step. It may get a product, the cell's formula, or both.
struct Place {
    const Job& job;
    int first_row, sequence, unit;
    bool has_product, steps;

    template <class T> __device__ T& in(int k) const {
        return static_cast<T*>(job.at[k].cells)[(job.at[k].is_packed * first_row + sequence) * job.at[k].pitch + unit];
    }
};

// A Cell loads its operands as it is made. `finish(place, products)` stores its results, and gives the first.
template <class Cell> __device__ __forceinline__ void run_steps(const Job& job) {
    __shared__ float sums[WARPS][COLUMNS][LINES + 4];
    int hidden = job.hidden, own = threadIdx.x % UNITS, column = threadIdx.x / UNITS;
    int kept = min(int(job.length + TURN - 1) / TURN, HELD);
    ThinProduct(job, blockIdx.x * UNITS).keep_weights();
    _Pragma("unroll 1") for (int step = 0; step < job.steps; step++) {
        Rows now = job.rows[step + 1], multiplied = job.other_x ? Rows{0, now.count} : job.rows[step];
        W *x = job.other_x && step % 2 ? job.other_x : job.x, *next_x = job.other_x && step % 2 ? job.x : job.other_x;
        bool has_waited = false;
        auto wait_for_the_step_before = [&] {
            while (!has_waited && threadIdx.x == THREADS - 1 && count_of(job.arrivals) < step * gridDim.x * gridDim.y) {}
            __syncthreads();  // It also frees `sums`.
            has_waited = true;
        };
        _Pragma("unroll 1") for (int first_unit = blockIdx.x * UNITS; first_unit < hidden; first_unit += gridDim.x * UNITS) {
            ThinProduct product(job, first_unit);
            product.kept = kept;
            _Pragma("unroll 1") for (int first = blockIdx.y * COLUMNS; first < max(now.count, multiplied.count); first += gridDim.y * COLUMNS) {
                int sequence = first + column, unit = first_unit + own, row = first + threadIdx.x % 32 / 4;
                bool exists = column < COLUMNS && unit < hidden;
                Place place{job, now.start, sequence, unit, exists && sequence < multiplied.count, exists && sequence < now.count};
                Cell cell(place);
                wait_for_the_step_before();
                product.multiply(sums, row < multiplied.count ? x + (multiplied.start + row) * job.pitch : nullptr);
                if (!place.has_product && !place.steps) continue;
                float products[GATES] = {};
                UNROLL for (int i = 0; i < GATES * WARPS; i++) products[i % GATES] += sums[i / GATES][column][i % GATES * UNITS + own];
                float first_result = cell.finish(place, products);
                if (next_x) next_x[sequence * job.pitch + unit] = first_result;
            }
        }
        wait_for_the_step_before();
        if (threadIdx.x == THREADS - 1) arrive(job.arrivals);
    }
}
