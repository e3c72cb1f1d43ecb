// The positions that sort each row of a dense matrix, or the first few of them.
// Parameters: T, the type sorted; Key, an unsigned type as wide as Acc<T>, or wider; CELLS.
// Each kernel leaves sorted runs in `entries`, or if that is null, the finished `positions`.
#include "order.cuh"

constexpr int THREADS = 256, TILE = 1024;

// No two of a row are equal, which makes the sort stable.
struct alignas(2 * sizeof(Key)) Entry {
    Key key, position;
    __device__ bool operator<(const Entry& other) const {
        return key < other.key || (key == other.key && position < other.position);
    }
};

// A bitonic sort of runs of `run` cells, a power of two up to TILE. The first `keep` of each go to rows of `kept`.
KERNEL sort_runs(const T* x, Entry* entries, int* positions, Index rows, Index length, int run, int keep, Index kept, bool descending) {
    __shared__ Entry tile[TILE];
    Index runs = (length + run - 1) / run, first_run = Index(blockIdx.x) * (TILE / run);
    for (int i = threadIdx.x; i < TILE; i += THREADS) {
        Index at = first_run + i / run, row = at / runs, column = at % runs * run + i % run;
        Key key = ~Key(0);
        if (row < rows && column < length) key = key_of<Key>(Acc<T>(x[row * length + column])) ^ (descending ? key : 0);
        tile[i] = {key, Key(column)};
    }
    for (int size = 2; size <= run; size *= 2) {
        for (int step = size / 2; step > 0; step /= 2) {
            __syncthreads();
            for (int pair = threadIdx.x; pair < TILE / 2; pair += THREADS) {
                int low = 2 * pair - (pair & (step - 1)), high = step == size / 2 ? low ^ (size - 1) : low + step;
                Entry a = tile[low], b = tile[high];
                if (b < a) tile[low] = b, tile[high] = a;
            }
        }
    }
    __syncthreads();
    for (int i = threadIdx.x; i < TILE; i += THREADS) {
        Index at = first_run + i / run, row = at / runs, column = at % runs * keep + i % run;
        if (row >= rows || i % run >= keep || column >= kept) continue;
        if (entries) entries[row * kept + column] = tile[i]; else positions[row * kept + column] = tile[i].position;
    }
}

// The same where few are kept: a warp holds a run of up to 32 * CELLS, and picks the least that is left, again and again.
KERNEL select_from_runs(const T* x, Entry* entries, int* positions, Index rows, Index length, int run, int keep, Index kept, bool descending) {
    Index runs = (length + run - 1) / run, at = thread_index() / 32, row = at / runs, first = at % runs * run + threadIdx.x % 32;
    if (row >= rows) return;
    Key keys[CELLS];
    unsigned left = 0;
    UNROLL for (int i = 0; i < CELLS; i++) {
        bool exists = first + 32 * i < length;
        keys[i] = key_of<Key>(Acc<T>(x[row * length + (exists ? first + 32 * i : 0)])) ^ (descending ? ~Key(0) : 0), left |= unsigned(exists) << i;
    }
    for (Index column = at % runs * keep, end = minimum(column + keep, kept); column < end; column++) {
        Entry own = {~Key(0), ~Key(0)};
        UNROLL for (int i = CELLS - 1; i >= 0; i--)
            if (left >> i & 1 && keys[i] <= own.key) own = {keys[i], Key(first + 32 * i)};
        Entry least = own;
        UNROLL for (int step = 1; step < 32; step *= 2) {
            Entry other = {__shfl_xor_sync(~0u, least.key, step), __shfl_xor_sync(~0u, least.position, step)};
            if (other < least) least = other;
        }
        if (least.position != own.position) continue;
        left &= ~(1u << (own.position - first) / 32);
        if (entries) entries[row * kept + column] = own; else positions[row * kept + column] = own.position;
    }
}

// Merges each `group` cells, which are sorted runs: an entry's new place is the number of smaller ones among them.
KERNEL merge_runs(const Entry* from, Entry* entries, int* positions, Index rows, Index length, Index run, Index group, Index keep, Index kept) {
    Index i = thread_index(), row = i / length, column = i % length;
    if (row >= rows) return;
    from += row * length;
    Entry entry = from[column];
    Index first = column - column % group, last = minimum(first + group, length), place = 0;
    for (Index start = first; start < last; start += run) {
        Index low = start;
        for (Index high = minimum(start + run, last); low < high;) {
            Index middle = (low + high) >> 1;
            if (from[middle] < entry) low = middle + 1; else high = middle;
        }
        place += low - start;
        if (place >= keep) return;
    }
    Index to = row * kept + column / group * keep + place;
    if (entries) entries[to] = entry; else positions[to] = entry.position;
}
