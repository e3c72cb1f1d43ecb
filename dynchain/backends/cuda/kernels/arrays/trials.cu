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
