// Batch and group normalization of a dense (samples, outer, channels, inner) array.
// Parameters: T, P and S, the types of x, of gamma and beta, and of the running statistics; VEC, elements to an access;
// LAST, whether inner is 1, so that an access spans channels.
//
// A block takes a tile of whole groups of channels in one sample, and one of gridDim.y parts of their cells. With one
// part, a single launch sums and applies. With more, one launch leaves each part's sums and a second one applies;
// `fold` runs between them if there are too many parts for every block to add up. There are no atomics.
// All arithmetic is in Acc<T>: most cards take 32 to 64 times as long over a double.
#include "block.cuh"

using A = Acc<T>;
constexpr int THREADS = 256;
constexpr int OWN = LAST ? VEC : 1;  // Channels to a thread.
using Own = Pack<A, OWN>;
using Values = Pack<A, VEC>;

// Of gy, and of gy times x's distance from its mean.
struct alignas(2 * sizeof(A)) Sums {
    A plain, weighted;
    __device__ Sums operator+(Sums other) const { return {plain + other.plain, weighted + other.weighted}; }
};

// Of some cells. Their mean is centre + rest, which keeps its digits where an offset dwarfs the spread.
struct alignas(16) Moments {
    A count, centre, rest, variance;

    // Those of both sets together.
    __device__ Moments operator+(Moments other) const {
        if (count == 0) return other;
        if (other.count == 0) return *this;
        A all = count + other.count, each = 1 / all, own_share = count * each, share = other.count * each;
        A distance = (other.centre - centre) + (other.rest - rest), moved = share * distance;
        A mean = centre + (rest + moved);
        A spread = variance + share * (other.variance - variance) + moved * (own_share * distance);
        return {all, mean, (centre - mean) + rest + moved, spread};
    }
};

enum Stage { SUM_AND_APPLY, SUM, APPLY, APPLY_FIXED };

// See _Tiling in ops/channel_normalization.py.
struct Tiling {
    Index samples, outer, channels, inner, group, span, tile_channels, tiles, accesses, longer, step, step_in_plane;
};

// A thread has two roles. It walks over cells of the channels from `local` on; and the first threads of a block each
// speak for one channel, whose coefficients they work out.
struct Thread {
    int span, lanes, lane, local;
    Index first_row, accesses, origin;
    bool speaks;
    Index sample_origin, channel, statistic;

    __device__ Thread(const Tiling& t) {
        span = t.span;
        int width = span / OWN;
        lanes = THREADS / width;
        lane = LAST ? threadIdx.x / width : threadIdx.x % lanes;
        local = LAST ? threadIdx.x % width * OWN : threadIdx.x / lanes;
        Index sample = blockIdx.x / unsigned(t.tiles), tile = blockIdx.x % unsigned(t.tiles) * t.tile_channels;
        Index in_tile = min(t.tile_channels, t.channels - tile);
        sample_origin = sample * t.outer * t.channels * t.inner;
        origin = sample_origin + (tile + local) * t.inner;
        first_row = Index(blockIdx.y) * lanes + lane;
        accesses = local < in_tile ? t.accesses + (first_row < t.longer) : 0;
        speaks = threadIdx.x < in_tile;
        channel = tile + threadIdx.x % span;
        statistic = sample * t.channels + channel;
    }
};

struct Nothing {
    __device__ void operator()(Index) const {}
};

// Calls body(offset, values of each array) for each of a thread's accesses, with many loads in flight.
// Sums go backwards and results forwards, so that each pass starts with what the one before left in the L2 cache.
// Between two runs of accesses, it calls pause(accesses so far).
template <bool BACKWARDS, int N, class Body, class Pause = Nothing>
__device__ inline void walk(const Tiling& t, const Thread& me, const T* const (&arrays)[N], Body body, Pause pause = {}) {
    constexpr int AHEAD = 8 / N;
    Index pitch = t.channels * t.inner, plane = LAST ? 1 : t.inner / VEC;
    Index in_plane = me.first_row % plane, distance = me.first_row / plane * pitch + in_plane * VEC;
    Index end = me.origin + (t.outer - 1) * pitch + (plane - 1) * VEC;
    for (Index left = me.accesses; left > 0; left -= AHEAD) {
        Index offsets[AHEAD];
        PackBits<T, VEC> raw[AHEAD][N];
        UNROLL for (int k = 0; k < AHEAD; k++) {
            offsets[k] = BACKWARDS ? end - distance : me.origin + distance;
            UNROLL for (int a = 0; a < N; a++)
                if (k < left) raw[k][a].word = *reinterpret_cast<const decltype(raw[k][a].word)*>(arrays[a] + offsets[k]);
            distance += t.step;
            if (!LAST && (in_plane += t.step_in_plane) >= plane) in_plane -= plane, distance += pitch - t.inner;
        }
        UNROLL for (int k = 0; k < AHEAD; k++) {
            if (k >= left) break;
            Values values[N];
            UNROLL for (int a = 0; a < N; a++) {
                UNROLL for (int i = 0; i < VEC; i++) values[a][i] = raw[k][a].pack[i];
            }
            body(offsets[k], values);
        }
        if (left > AHEAD) pause(me.accesses - left + AHEAD);
    }
}

// Adds up values of the threads that are `span` apart, and gives each of them the total.
template <class V> __device__ inline V column_total(V value, int span) {
    return column_reduce<THREADS>(Pack<V, 1>{{value}}, span, Sum())[0];
}

// Adds up, for each channel, what the threads found: `own(i)` for a thread's channel i.
template <class V, class Of> __device__ inline V block_total(const Thread& me, Of own) {
    __shared__ V cells[OWN][THREADS + 1];  // The spare cell spreads the reads over the banks.
    UNROLL for (int i = 0; i < OWN; i++) cells[i][(me.lane * me.span + me.local) / OWN] = own(i);
    __syncthreads();
    const V* column = &cells[threadIdx.x % OWN][threadIdx.x / OWN];
    V total = *column;
    UNROLL for (int k = 1; k < OWN; k++) total = total + column[k * THREADS / OWN];
    return column_total(total, me.span);
}

// Adds up column `at` of (parts, length) partial results. Threads `span` apart share a column.
template <class V> __device__ inline V gather(const V* partials, Index at, bool exists, Index length, int parts, int span) {
    V total = {};
    _Pragma("unroll 4") for (int part = threadIdx.x / span; exists && part < parts; part += THREADS / span)
        total = total + partials[part * length + at];
    return parts == 1 ? total : column_total(total, span);
}

template <class V> __device__ inline V gather(const Tiling& t, const Thread& me, const V* partials, int parts) {
    bool exists = threadIdx.x % me.span < t.tile_channels && me.channel < t.channels;
    return gather(partials, me.statistic, exists, t.samples * t.channels, parts, me.span);
}

// From its channel's result, a speaking thread gets its group's.
template <class V> __device__ inline V group_total(const Tiling& t, const Thread& me, V value) {
    int group = t.group;
    if (group == 1) return value;
    __shared__ V of_channel[THREADS];
    of_channel[threadIdx.x] = value;
    __syncthreads();
    V total = {};
    for (int i = 0, first = threadIdx.x / group * group; me.speaks && i < group; i++) total = total + of_channel[first + i];
    return total;
}

// Hands the speaking threads' coefficients to the threads that walk their channels.
template <int N> __device__ inline void share(const Thread& me, const A (&from)[N], Own (&to)[N]) {
    __shared__ Own cells[N][THREADS / OWN];
    __syncthreads();
    UNROLL for (int n = 0; n < N; n++) cells[n][threadIdx.x / OWN][threadIdx.x % OWN] = from[n];
    __syncthreads();
    UNROLL for (int n = 0; n < N; n++) to[n] = cells[n][me.local / OWN];
}

// y = (x - centre) * scale + shift. The rest of the mean goes into the shift.
enum Coefficient { CENTRE, SCALE, SHIFT };

__device__ inline A apply_affine(const Own (&affine)[3], A x, int i) {
    return (x - affine[CENTRE][i % OWN]) * affine[SCALE][i % OWN] + affine[SHIFT][i % OWN];
}

// Under APPLY_FIXED the running statistics are read. Otherwise they are updated, if given.
KERNEL __launch_bounds__(THREADS, 2) forward(
    Tiling t, int stage, int parts, Moments* partials, const T* x, const P* gamma, const P* beta, T* y,
    double* means, double* inv_stds, S* running_mean, S* running_var, double eps, double decay) {
    Thread me(t);
    using Running = decltype(A() + Acc<S>());
    A weight = 0, bias = 0;
    Running old_mean = 0, old_var = 1;
    if (me.speaks) weight = Acc<P>(gamma[me.channel]), bias = Acc<P>(beta[me.channel]);
    if (me.speaks && running_mean) old_mean = Acc<S>(running_mean[me.channel]), old_var = Acc<S>(running_var[me.channel]);
    bool writes = me.speaks && blockIdx.y == 0 && stage != APPLY_FIXED;

    Moments found = {1, A(old_mean), sizeof(Running) > sizeof(A) ? A(old_mean - A(old_mean)) : 0, A(old_var)};
    if (stage != APPLY_FIXED) {
        if (stage == APPLY) {
            found = gather(t, me, partials, parts);
        } else {
            Own first = {}, second = {}, centre = {};
            bool started = false;
            walk<true, 1>(t, me, {x}, [&](Index, Values* in) {
                UNROLL for (int i = 0; i < OWN; i++) centre[i] = started ? centre[i] : in[0][i];
                started = true;
                UNROLL for (int i = 0; i < VEC; i++) {
                    A d = in[0][i] - centre[i % OWN];
                    first[i % OWN] += d, second[i % OWN] += d * d;
                }
            }, [&](Index accesses) {
                // The centre moves to the mean so far, or a first value that is an outlier would swamp the squares.
                A count = accesses * (VEC / OWN), share = 1 / count;
                UNROLL for (int i = 0; i < OWN; i++) {
                    A mean = centre[i] + first[i] * share, moved = mean - centre[i];
                    second[i] += moved * (count * moved - 2 * first[i]);
                    first[i] -= count * moved, centre[i] = mean;
                }
            });
            A count = me.accesses * (VEC / OWN), each = 1 / count;
            found = block_total<Moments>(me, [&](int i) {
                A rest = first[i] * each;
                return Moments{count, centre[i], rest, second[i] * each - rest * rest};
            });
        }
        if (stage == SUM) {
            if (me.speaks) partials[blockIdx.y * t.samples * t.channels + me.statistic] = found;
            return;
        }
        found = group_total(t, me, found);
        found.variance = maximum(found.variance, A(0));
    }
    // The last term gives NaN, and not 0, if the squares have overflowed. A wide running variance holds that as NaN.
    bool may_have_overflowed = stage != APPLY_FIXED || sizeof(S) == 2;
    A inv_std = 1 / sqrt(found.variance + A(eps)) + (may_have_overflowed ? 0 * found.variance : A(0)), scale = weight * inv_std;
    if (writes) means[me.statistic] = double(found.centre) + found.rest, inv_stds[me.statistic] = inv_std;
    if (writes && running_mean) {
        Running kept = decay, taken = 1 - decay, count = t.outer * t.inner;
        running_mean[me.channel] = S(Acc<S>(kept * old_mean + taken * (Running(found.centre) + found.rest)));
        running_var[me.channel] = S(Acc<S>(kept * old_var + taken * (found.variance + 0 * found.variance) * (count / maximum(count - 1, Running(1)))));
    }

    Own affine[3];
    share<3>(me, {found.centre, scale, bias - found.rest * scale}, affine);
    walk<false, 1>(t, me, {x}, [&](Index at, Values* in) {
        Values out;
        UNROLL for (int i = 0; i < VEC; i++) out[i] = apply_affine(affine, in[0][i], i);
        store(y + at, out);
    });
}

// One sample's parameter gradients go to ggamma and gbeta; those of several go to `of_samples`, for `fold`.
KERNEL __launch_bounds__(THREADS, 2) backward(
    Tiling t, int stage, int parts, Sums* partials, const T* x, const T* gy, const P* gamma,
    const double* means, const double* inv_stds, T* gx, P* ggamma, P* gbeta, Sums* of_samples, int fixed) {
    Thread me(t);
    A weight = 0, mean = 0, rest = 0, inv_std = 0;
    if (me.speaks) {
        weight = Acc<P>(gamma[me.channel]), inv_std = inv_stds[me.statistic];
        mean = means[me.statistic], rest = means[me.statistic] - mean;
    }
    Own centre[1];
    share<1>(me, {mean}, centre);

    Sums sums;
    if (stage == APPLY) {
        sums = gather(t, me, partials, parts);
    } else {
        Own first = {}, second = {};
        walk<true, 2>(t, me, {x, gy}, [&](Index, Values* in) {
            UNROLL for (int i = 0; i < VEC; i++)
                first[i % OWN] += in[1][i], second[i % OWN] += in[1][i] * (in[0][i] - centre[0][i % OWN]);
        });
        sums = block_total<Sums>(me, [&](int i) { return Sums{first[i], second[i]}; });
    }
    if (stage == SUM) {
        if (me.speaks) partials[blockIdx.y * t.samples * t.channels + me.statistic] = sums;
        return;
    }
    sums.weighted = (sums.weighted - rest * sums.plain) * inv_std;
    if (me.speaks && blockIdx.y == 0) {
        if (of_samples) of_samples[me.statistic] = sums;
        else gbeta[me.channel] = P(Acc<P>(sums.plain)), ggamma[me.channel] = P(Acc<P>(sums.weighted));
    }

    // gx = gy * scale + (x - centre) * slope + offset
    Sums total = group_total(t, me, Sums{weight * sums.plain, weight * sums.weighted});
    A count = t.outer * t.inner * t.group, slope = -total.weighted / count * inv_std * inv_std;
    Own line[3];
    share<3>(me, {slope, -total.plain / count * inv_std - rest * slope, weight * inv_std}, line);
    walk<false, 2>(t, me, {x, gy}, [&](Index at, Values* in) {
        Values out;
        UNROLL for (int i = 0; i < VEC; i++) {
            A through_statistics = (in[0][i] - centre[0][i % OWN]) * line[0][i % OWN] + line[1][i % OWN];
            out[i] = in[1][i] * line[2][i % OWN] + (fixed ? 0 : through_statistics);
        }
        store(gx + at, out);
    });
}

// Adds up (parts, length) partial results, and calls `keep(column, total)`.
template <class V, class Keep> __device__ inline void fold(const V* partials, Index length, int parts, int span, Keep keep) {
    Index at = Index(blockIdx.x) * span + threadIdx.x % span;
    V total = gather(partials, at, at < length, length, parts, span);
    if (threadIdx.x < span && at < length) keep(at, total);
}

KERNEL fold_moments(Moments* partials, Index length, int parts, int span) {
    fold(partials, length, parts, span, [&](Index at, Moments total) { partials[at] = total; });
}

KERNEL fold_sums(Sums* partials, Index length, int parts, int span) {
    fold(partials, length, parts, span, [&](Index at, Sums total) { partials[at] = total; });
}

KERNEL fold_samples(const Sums* of_samples, Index length, int samples, int span, P* ggamma, P* gbeta) {
    fold(of_samples, length, samples, span, [&](Index at, Sums total) {
        gbeta[at] = P(Acc<P>(total.plain)), ggamma[at] = P(Acc<P>(total.weighted));
    });
}
