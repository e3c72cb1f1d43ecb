// Work on index arrays themselves.
#include "block.cuh"
#include "lookup.cuh"

// Reports an index that is out of range.
KERNEL check_indices(Lookup lookup) {
    if (Index i = thread_index(); i < lookup.count) lookup(i);
}

// The same in one block, which also counts those that are not ignored.
KERNEL __launch_bounds__(1024) check_and_count(Lookup lookup, Index* count) {
    int own = 0;
    for (Index i = threadIdx.x; i < lookup.count; i += blockDim.x) own += lookup(i) != IGNORED;
    own = lanes_reduce(own, blockDim.x, Sum());
    if (threadIdx.x == 0) *count = own;
}

// Keys are distinct, and ascend by row and then by position. An invalid index goes to row 0, an ignored one last.
KERNEL make_keys(Lookup lookup, Index* keys) {
    Index i = thread_index();
    if (i >= lookup.count) return;
    Index row = lookup(i);
    keys[i] = (row == IGNORED ? lookup.limit : row == INVALID ? 0 : row) * lookup.count + i;
}

// Merges every `fan` sorted runs of length `run`: a key's new place is the number of smaller ones among them.
KERNEL merge_runs(const Index* keys, Index* merged, Index count, Index run, int fan) {
    Index i = thread_index();
    if (i >= count) return;
    Index key = keys[i], first = i - i % (run * fan), last = minimum(first + run * fan, count), place = first;
    for (Index start = first; start < last; start += run) {
        Index low = start;
        for (Index high = minimum(start + run, last); low < high;) {
            Index middle = (low + high) >> 1;
            if (keys[middle] < key) low = middle + 1; else high = middle;
        }
        place += low - start;
    }
    merged[place] = key;
}

// Extends indices into merged axes by one more axis. `so_far` may be `flat`, or null at the first axis.
KERNEL append_index(Lookup lookup, const Index* so_far, bool from_position, Index* flat) {
    Index i = thread_index();
    if (i >= lookup.count) return;
    Index before = so_far ? so_far[i] : from_position ? i : 0, row = lookup(i);
    flat[i] = before < 0 || row < 0 ? REPORTED : before * lookup.limit + row;
}

struct alignas(8) Bytes { unsigned char at[3840]; };

KERNEL write_bytes(unsigned char* y, int count, const Bytes bytes) {
    Index i = thread_index();
    if (i < count) y[i] = bytes.at[i];
}
