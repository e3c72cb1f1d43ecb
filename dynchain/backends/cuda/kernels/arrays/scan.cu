// y[i] = a[i] * y[i - 1] + b[i] along the middle axis of dense (outer, length, inner) arrays of T.
// A null `a` stands for ones. With a null `b` the start is 1, which gives the running product; otherwise it is 0.
// A thread takes `chunk` steps. The chunks' summaries, in the order of the scan, obey the same recurrence.

struct Walk {
    Index at, step, steps, chunk_number;

    __device__ Walk(Index outer, Index length, Index inner, Index chunk, bool reverse) {
        Index chunks = (length + chunk - 1) / chunk, i = thread_index(), slab = i / inner / chunks;
        chunk_number = i / inner % chunks;
        Index first = chunk_number * chunk;
        steps = slab < outer ? minimum(chunk, length - first) : 0;
        at = (slab * length + (reverse ? length - 1 - first : first)) * inner + i % inner;
        step = reverse ? -inner : inner;
    }
};

__device__ inline double advance(double y, const T* a, const T* b, Index at) {
    if (a) y *= Acc<T>(a[at]);
    return b ? y + Acc<T>(b[at]) : y;
}

KERNEL summarize_chunks(const T* a, const T* b, double* products, double* sums, Index outer, Index length, Index inner, Index chunk, bool reverse) {
    Walk walk(outer, length, inner, chunk, reverse);
    if (walk.steps == 0) return;
    double product = 1, sum = 0;
    for (Index k = 0, at = walk.at; k < walk.steps; k++, at += walk.step) {
        product = advance(product, a, nullptr, at);
        sum = advance(sum, a, b, at);
    }
    if (a) products[thread_index()] = product;
    if (b) sums[thread_index()] = sum;
}

// `carried` holds y at the end of each chunk.
KERNEL scan_chunks(const T* a, const T* b, const double* carried, T* y, Index outer, Index length, Index inner, Index chunk, bool reverse) {
    Walk walk(outer, length, inner, chunk, reverse);
    if (walk.steps == 0) return;
    double value = walk.chunk_number ? carried[thread_index() - inner] : b ? 0 : 1;
    for (Index k = 0, at = walk.at; k < walk.steps; k++, at += walk.step) {
        value = advance(value, a, b, at);
        y[at] = T(Acc<T>(value));
    }
}

// The same where `inner` is 1, for chunks of up to 32. A warp moves its threads' chunks through shared memory, one at a time.
KERNEL scan_rows(const T* a, const T* b, const double* carried, T* y, Index outer, Index length, Index inner, Index chunk, bool reverse) {
    __shared__ T cells[2][64][33];
    Walk walk(outer, length, inner, chunk, reverse);
    int lane = threadIdx.x % 32;
    auto each_cell = [&](auto visit) {
        UNROLL for (int i = 0; i < 32; i++) {
            Index at = __shfl_sync(~0u, walk.at, i) + lane * walk.step;
            if (lane < __shfl_sync(~0u, int(walk.steps), i)) visit(threadIdx.x - lane + i, at);
        }
    };
    if (a) each_cell([&](int row, Index at) { cells[0][row][lane] = a[at]; });
    if (b) each_cell([&](int row, Index at) { cells[1][row][lane] = b[at]; });
    __syncwarp();
    double value = walk.chunk_number && walk.steps ? carried[thread_index() - 1] : b ? 0 : 1;
    for (int k = 0; k < walk.steps; k++) {
        value = advance(value, a ? cells[0][threadIdx.x] : nullptr, b ? cells[1][threadIdx.x] : nullptr, k);
        cells[0][threadIdx.x][k] = T(Acc<T>(value));
    }
    __syncwarp();
    each_cell([&](int row, Index at) { y[at] = cells[0][row][lane]; });
}
