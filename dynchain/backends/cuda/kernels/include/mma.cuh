// A warp's product of 16 rows with 8 columns on tensor cores. Of each row, a thread has two words of type W.
#if __CUDA_ARCH__ >= 800
template <class W>
__device__ inline void mma(float (&c)[4], unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b0, unsigned b1) {
#define MMA(kind) \
    asm("mma.sync.aligned." kind ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]) : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1))
    if constexpr (sizeof(W) == 4) MMA("m16n8k8.row.col.f32.tf32.tf32");
    else if constexpr (IS_BFLOAT16<W>) MMA("m16n8k16.row.col.f32.bf16.bf16");
    else MMA("m16n8k16.row.col.f32.f16.f16");
}
#endif

// 16 bytes of a row. The order of a sum's terms is free, so neighbours may stand for the cells that `mma` assigns.
using Run = Pack<unsigned, 4>;

// Left to themselves, tensor cores would cut a float32 off.
template <class W> __device__ inline Run rounded_for_mma(Run cells) {
    UNROLL for (int i = 0; i < 4 && sizeof(W) == 4; i++) {
#if __CUDA_ARCH__ >= 900
        asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(cells[i]) : "f"(__uint_as_float(cells[i])));
#elif __CUDA_ARCH__ >= 800
        asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(cells[i]) : "f"(__uint_as_float(cells[i])));
#endif
    }
    return cells;
}
