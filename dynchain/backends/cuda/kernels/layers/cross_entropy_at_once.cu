// `cross_entropy_rows` and `cross_entropy_backward` in one, for the mean over rows, of which a block takes one.
// Each of its THREADS keeps KEPT vectors: the first in shared memory, and the last HELD in registers. Any others
// it reads again, from the cache.
#include "layers/softmax.cu"

constexpr int HELD = KEPT > 8 ? 10 : 4, STAGED = KEPT - HELD, STEP = THREADS * VEC;
using Raw = decltype(PackBits<T, VEC>::word);

// Widens anew each time. The compiler would rather keep the widened values, for which there is no room.
__device__ inline Values widened(Raw raw) {
    PackBits<T, VEC> bits;
#ifdef __CUDACC__
    if constexpr (sizeof(Raw) == 16) {
        UNROLL for (int i = 0; i < 4; i++) asm volatile("" : "+r"(reinterpret_cast<unsigned*>(&raw)[i]));
    }
#endif
    bits.word = raw;
    Values values;
    UNROLL for (int i = 0; i < VEC; i++) values[i] = bits.pack[i];
    return values;
}

// To shared memory, through no register where the card can.
__device__ inline void start_copy(Raw& to, const Raw* from) {
#if __CUDA_ARCH__ >= 800
    if constexpr (sizeof(Raw) == 16)
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(unsigned(__cvta_generic_to_shared(&to))), "l"(from) : "memory");
    else
#endif
    to = *from;
}

// gx may be x.
KERNEL __launch_bounds__(THREADS, (HELD > 4 ? 768 : 1152) / THREADS) cross_entropy_at_once(const T* x, const Label* t, const T* weights, const A* gy, const A* scale, A* rows, T* gx, Index ignore, Index* fault, Index length) {
    Line rest(gridDim.x, length, 1, THREADS);
    rest.lane += KEPT * THREADS;
    Exponentials sum;
    rest.read({x}, [&](Index, Index, Values* in) { sum.add(in[0]); });

    __shared__ Raw staged[STAGED ? STAGED : 1][THREADS];
    Raw held[HELD];
    Index own = rest.first + threadIdx.x * VEC;
    int left = min(length, Index(KEPT * STEP)) - threadIdx.x * VEC;
    auto kept = [&](int k) -> Raw& { return k < STAGED ? staged[k][threadIdx.x] : held[k - STAGED]; };
    const Raw* source = reinterpret_cast<const Raw*>(x + own);
    UNROLL for (int k = 0; k < KEPT; k++) {
        const Raw* from = source + (k * STEP < left ? k * THREADS : -int(threadIdx.x));
        if (k < STAGED) start_copy(kept(k), from);
        else kept(k) = *from;
    }
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_all;" ::: "memory");
#endif
    UNROLL for (int k = 0; k < KEPT; k++)
        if (k * STEP < left) sum.add(widened(kept(k)));
    auto found = sum.of_all(THREADS);

    Index label = t[blockIdx.x];
    bool counts = label != ignore, is_valid = label >= 0 && label < length;
    A weight = !counts ? A(0) : !is_valid ? A(NOT_A_NUMBER) : weights ? A(weights[label]) : A(1);
    A peak = found[0], factor = weight * (*gy * *scale), share = factor / found[1], at_label = 0;
    if (threadIdx.x == 0) {
        if (counts && !is_valid) report_index(fault, label, length);
        A log_total = log(found[1]), log_share = counts && is_valid ? A(x[rest.first + label]) - peak - log_total : 0;
        A results[] = {-weight * log_share, A(counts), peak, log_total};
        save_line(rows, gridDim.x, blockIdx.x, results, label, weights != nullptr, weight);
        at_label = factor * (exponential(log_share) - 1);
    }
    __syncthreads();  // The label's score has been read.
    auto write = [&](Index offset, Values values) {
        UNROLL for (int i = 0; i < VEC; i++) values[i] = weight == 0 ? 0 : share * exponential(values[i] - peak);
        store(gx + offset, values);
    };
    UNROLL for (int k = 0; k < KEPT; k++)
        if (k * STEP < left) write(own + k * STEP, widened(kept(k)));
    rest.read({x}, [&](Index, Index offset, Values* in) { write(offset, in[0]); });
    __syncthreads();
    if (threadIdx.x == 0 && is_valid && weight != 0) gx[rest.first + label] = T(at_label);
}
