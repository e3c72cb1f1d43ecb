// Moves a replayed step's inputs or results, of whatever dtypes, and sets its changing numbers, in one launch.

struct Copy { Index first_block; const char* from; char* to; Index bytes; };
struct Copies { Copy at[COPIES]; };
struct Numbers { double at[NUMBERS]; };

constexpr int THREADS = 256, PER_BLOCK = THREADS * 64;

// The last block writes the numbers, in both precisions.
KERNEL transfer(int count, const Copies copies, int known, const Numbers numbers, float* narrow, double* wide) {
    if (blockIdx.x == gridDim.x - 1) {
        if (threadIdx.x < known) narrow[threadIdx.x] = wide[threadIdx.x] = numbers.at[threadIdx.x];
        return;
    }
    int i = count - 1;
    while (copies.at[i].first_block > blockIdx.x) i--;
    const char* from = copies.at[i].from;
    char* to = copies.at[i].to;
    Index start = (blockIdx.x - copies.at[i].first_block) * PER_BLOCK, stop = minimum(start + PER_BLOCK, copies.at[i].bytes);
    if ((Index(from) | Index(to)) % 16 == 0) {
        using Wide = Word<16>::type;
        _Pragma("unroll 4") for (Index at = start + threadIdx.x * 16; at + 16 <= stop; at += THREADS * 16)
            *reinterpret_cast<Wide*>(to + at) = *reinterpret_cast<const Wide*>(from + at);
        start = stop - stop % 16;
    }
    for (Index at = start + threadIdx.x; at < stop; at += THREADS) to[at] = from[at];
}
