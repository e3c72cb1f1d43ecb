// Moves a replayed step's inputs or results, of whatever dtypes, and sets its changing numbers, in one launch.
// Parameters: COPIES and NUMBERS, the most that a launch takes.

// Only the last two fields change from one launch to the next. Copies go inward, from `others` to their own arrays; or
// outward, as a graph's last node, to the addresses that the launch before the graph has left among the numbers.
struct Job {
    Index copies, known, inward;
    float* narrow;
    double* wide;
    struct { Index first_block, bytes; char* own; } at[COPIES];
    char* others[COPIES];
    double numbers[NUMBERS];
};

constexpr int THREADS = 256, PER_BLOCK = THREADS * 64;

// The last block writes the numbers, in both precisions.
KERNEL transfer(const Job job) {
    if (blockIdx.x == gridDim.x - 1) {
        if (threadIdx.x < job.known) job.narrow[threadIdx.x] = job.wide[threadIdx.x] = job.numbers[threadIdx.x];
        return;
    }
    int i = job.copies - 1;
    while (job.at[i].first_block > blockIdx.x) i--;
    if (job.inward && job.others[i] == job.at[i].own) return;  // A gradient that accumulates where it lies.
    const char* __restrict__ from = job.inward ? job.others[i] : job.at[i].own;
    char* __restrict__ to = job.inward ? job.at[i].own : reinterpret_cast<char*>(Index(job.wide[i]));
    Index start = (blockIdx.x - job.at[i].first_block) * PER_BLOCK, stop = minimum(start + PER_BLOCK, job.at[i].bytes);
    if ((Index(from) | Index(to)) % 16 == 0) {
        using Wide = Word<16>::type;
        Wide words[4];
        Index at = start + threadIdx.x * 16;
        UNROLL for (int k = 0; k < 4; k++)
            if (at + k * THREADS * 16 + 16 <= stop) words[k] = *reinterpret_cast<const Wide*>(from + at + k * THREADS * 16);
        UNROLL for (int k = 0; k < 4; k++)
            if (at + k * THREADS * 16 + 16 <= stop) *reinterpret_cast<Wide*>(to + at + k * THREADS * 16) = words[k];
        start = stop - stop % 16;
    } else if ((Index(from) | Index(to)) % 4 == 0) {
        UNROLL for (int k = 0; k < 16; k++) {
            Index at = start + (k * THREADS + threadIdx.x) * 4;
            if (at + 4 <= stop) *reinterpret_cast<unsigned*>(to + at) = *reinterpret_cast<const unsigned*>(from + at);
        }
        start = stop - stop % 4;
    }
    for (Index at = start + threadIdx.x; at < stop; at += THREADS) to[at] = from[at];
}
