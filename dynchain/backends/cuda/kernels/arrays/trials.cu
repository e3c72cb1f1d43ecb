// What timing launches takes, and checking the candidates for a product.

// Times are in nanoseconds.
__device__ inline Index now() {
    Index time = 0;
#ifdef __CUDACC__
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
#endif
    return time;
}

KERNEL note_time(Index* at) { *at = now(); }

// Holds its stream up until the host sets a flag, or the time is over.
KERNEL pause_until(const volatile Index* flag, Index longest) {
    for (Index start = now(), passed = 0; !*flag && passed >= 0 && passed < longest;) passed = now() - start;
}

// Sums of +1 and -1 are exact in any order, so all ways to multiply such matrices must give the same bits.
using Bits = unsigned long long;

__device__ inline Bits mixed(Bits x) {
    for (int i = 0; i < 2; i++) x = (x ^ x >> 31) * 0x9e3779b97f4a7c15ull;
    return x ^ x >> 29;
}

// `one` has the bits of 1 in a 16-bit float.
KERNEL draw_signs(Bits* to, Index count, Index one) {
    if (Index i = thread_index(); i < count) to[i] = (mixed(i + count * one) & 0x8000800080008000ull) | one * 0x0001000100010001ull;
}

KERNEL digest(const Bits* from, Index count, Index threads, Bits* total) {
    Bits sum = 0;
    _Pragma("unroll 8") for (Index i = thread_index(); i < count; i += threads) sum += mixed(from[i] + i);
    atomicAdd(total, sum);
}
