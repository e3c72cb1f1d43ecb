// Hopper's TMA and wgmma, for square boxes of the 16-bit type H. Places in shared memory are given by their addresses.

constexpr int BOX = 64, BOX_BYTES = BOX * BOX * 2;

#ifdef __CUDACC__
struct alignas(64) TensorMap { Index cells[16]; };

extern __shared__ __align__(1024) char memory[];
__device__ inline unsigned first_box() { return unsigned(__cvta_generic_to_shared(memory)) + 1023 & ~1023u; }
__device__ inline char* in_memory(unsigned address) { return memory + (address - unsigned(__cvta_generic_to_shared(memory))); }

__device__ inline void wait_for(unsigned barrier, int lap) {
    asm volatile("{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra again; }"
                 ::"r"(barrier), "r"(lap) : "memory");
}

// For wgmma: 16 steps of the inner axis, in boxes that TMA has swizzled by 128 bytes.
template <bool ALONG_K> __device__ inline unsigned long long operand(unsigned box, int step) {
    unsigned low = ((box & 0x3ffff) >> 4) + (step * (ALONG_K ? 32 : 16 * 128) >> 4) + ((ALONG_K ? 1 : BOX_BYTES >> 4) << 16);
    return 1ull << 62 | (1024ull >> 4) << 32 | low;
}

__device__ inline unsigned rounded_pair(float low, float high) {
    unsigned pair;
    if constexpr (IS_BFLOAT16<H>) return bfloat16_pair(low, high);
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

// A barrier's lap ends once the bytes that one thread has announced have come.
__device__ inline void make_barrier(unsigned barrier) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], 1; fence.mbarrier_init.release.cluster;" ::"r"(barrier) : "memory");
}

__device__ inline void announce(unsigned barrier, int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

// Where a box lies in an array of four axes, the last one first.
struct Corner { int column, row, head, sample; };

__device__ inline void fetch_box(unsigned box, const TensorMap& map, Corner at, unsigned barrier) {
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4, %5}], [%6];"
                 ::"r"(box), "l"(&map), "r"(at.column), "r"(at.row), "r"(at.head), "r"(at.sample), "r"(barrier) : "memory");
}

__device__ inline void store_box(unsigned box, const TensorMap& map, Corner at) {
    asm volatile("cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%1, {%2, %3, %4, %5}], [%0];"
                 ::"r"(box), "l"(&map), "r"(at.column), "r"(at.row), "r"(at.head), "r"(at.sample) : "memory");
}

__device__ inline void show_stores_to_tma() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
__device__ inline void finish_storing() { asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::: "memory"); }

// A thread's share of a warpgroup's box. Cell i is in row `16 * warp + lane / 4 + i / 2 % 2 * 8` and in column
// `i / 4 * 8 + lane % 4 * 2 + i % 2`. Pairs are two neighbouring cells in H.
using Cells = float[32];
using Pairs = unsigned[16];

template <bool TRANSPOSES> __device__ inline void load_pairs(Pairs& pairs, unsigned box) {
    int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    UNROLL for (int step = 0; step < 4; step++) {
        int row = TRANSPOSES ? 16 * step + lane / 16 * 8 + lane % 8 : 16 * warp + lane % 16;
        int vector = TRANSPOSES ? 2 * warp + lane / 8 % 2 : 2 * step + lane / 16;
        unsigned* to = pairs + 4 * step;
#define LOAD(kind) asm volatile("ldmatrix.sync.aligned.m8n8.x4" kind ".shared.b16 {%0, %1, %2, %3}, [%4];" \
    : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(box + row * 128 + (vector ^ lane % 8) * 16) : "memory")
        if constexpr (TRANSPOSES) LOAD(".trans");
        else LOAD("");
    }
}

__device__ inline void store_pairs(unsigned box, const Pairs& pairs) {
    int lane = threadIdx.x % 32, row = threadIdx.x / 32 * 16 + lane % 16;
    UNROLL for (int step = 0; step < 4; step++) {
        const unsigned* from = pairs + 4 * step;
        asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                     ::"r"(box + row * 128 + (2 * step + lane / 16 ^ lane % 8) * 16), "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3]) : "memory");
    }
}

#define EIGHT(d, i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define ALL_CELLS(d) EIGHT(d, 0), EIGHT(d, 8), EIGHT(d, 16), EIGHT(d, 24)
#define SQUARE_PRODUCT(types, operands, d, adds, ...) \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %32, 0; wgmma.mma_async.sync.aligned.m64n64k16.f32." types \
                 " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, %22," \
                 " %23, %24, %25, %26, %27, %28, %29, %30, %31}, " operands "; }" : ALL_CELLS(d) : "r"(adds), __VA_ARGS__)
#define IN_H(...) if constexpr (IS_BFLOAT16<H>) SQUARE_PRODUCT("bf16.bf16", __VA_ARGS__); else SQUARE_PRODUCT("f16.f16", __VA_ARGS__)

// Products are started between these two, and are done once `finish_products` has been called with their results.
__device__ inline void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void send_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// The last LEFT that were sent may go on.
template <int LEFT = 0> __device__ inline void finish_products(Cells& d) {
    asm volatile("wgmma.wait_group.sync.aligned %32;" : ALL_CELLS(d) : "n"(LEFT) : "memory");
}

// d = a times the transpose of b, of which 16 * STEPS columns lie in boxes that follow each other.
template <int STEPS> __device__ inline void multiply_rows(Cells& d, unsigned a, unsigned b) {
    UNROLL for (int step = 0; step < STEPS; step++) {
        unsigned far = step / 4 * BOX_BYTES;
        IN_H("%33, %34, p, 1, 1, 0, 0", d, step, "l"(operand<true>(a + far, step % 4)), "l"(operand<true>(b + far, step % 4)));
    }
}

// d += a times b.
__device__ inline void add_product(Cells& d, const Pairs& a, unsigned b) {
    UNROLL for (int step = 0; step < 4; step++) {
        const unsigned* own = a + 4 * step;
        IN_H("{%33, %34, %35, %36}, %37, p, 1, 1, 1", d, 1, "r"(own[0]), "r"(own[1]), "r"(own[2]), "r"(own[3]), "l"(operand<false>(b, step)));
    }
}

__device__ inline float power_of_two(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}
#endif
