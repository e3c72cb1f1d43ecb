// Softmax and its cross entropy along the middle axis of a dense (outer, length, inner) array.
// Parameters: T; VEC, elements to an access, which is 1 unless inner is; Label, the labels' type.
// `lanes` threads share a line. They read it twice, the second time from the cache.
#include "block.cuh"

using A = Acc<T>;
using Values = Pack<A, VEC>;

// The fast exponential's error is far below a 16-bit type's rounding.
__device__ inline A exponential(A x) {
    if constexpr (sizeof(T) == 2) return __expf(x);
    else return exp(x);
}

struct Line {
    Index number, first, step;
    int lane, lanes;
    Index length;  // 0 for a thread beyond the last line, which still has to take part in reductions.

    // If it `takes_turns`, neighbouring threads have neighbouring lines, and cannot combine their values.
    __device__ Line(Index lines, Index full_length, Index inner, int lanes, bool takes_turns = false) : lanes(lanes) {
        int count = blockDim.x / lanes;
        number = Index(blockIdx.x) * count + (takes_turns ? threadIdx.x % count : threadIdx.x / lanes);
        lane = takes_turns ? threadIdx.x / count : threadIdx.x % lanes;
        step = inner;
        first = inner == 1 ? number * full_length : number / inner * full_length * inner + number % inner;
        length = number < lines ? full_length : 0;
    }
    // Calls visit(position along the line, offset, the values of each array there) for each of this thread's vectors.
    // The loads go ahead, so that many are in flight, and so that `visit` may write over an array.
    template <int N, class Visit> __device__ void read(const T* const (&arrays)[N], Visit visit) const {
        constexpr int AHEAD = 4;
        for (Index start = lane * VEC; start < length; start += AHEAD * lanes * VEC) {
            PackBits<T, VEC> raw[AHEAD][N];
            UNROLL for (int k = 0; k < AHEAD; k++) {
                Index at = start + k * lanes * VEC;
                UNROLL for (int a = 0; a < N; a++)
                    if (at < length) raw[k][a].word = *reinterpret_cast<const decltype(raw[k][a].word)*>(arrays[a] + offset(at));
            }
            UNROLL for (int k = 0; k < AHEAD; k++) {
                Index at = start + k * lanes * VEC;
                if (at >= length) break;
                Values values[N];
                UNROLL for (int a = 0; a < N; a++) {
                    UNROLL for (int i = 0; i < VEC; i++) values[a][i] = raw[k][a].pack[i];
                }
                visit(at, offset(at), values);
            }
        }
    }
    __device__ Index offset(Index at) const { return first + (VEC > 1 ? at : at * step); }
};

// A line's maximum, and the sum of exp(x - maximum), in one pass.
struct Exponentials {
    A peak = sizeof(A) == 4 ? -3.4028234663852886e38 : -1.7976931348623157e308, total = 0;

    __device__ void add(const Values& values) {
        A before = peak;
        UNROLL for (int i = 0; i < VEC; i++) peak = fmax(peak, values[i]);
        total *= exponential(before - peak);
        UNROLL for (int i = 0; i < VEC; i++) total += exponential(values[i] - peak);
    }
    __device__ Pack<A, 2> of_all(int lanes) const {
        A common = lanes_reduce(peak, lanes, Max());
        return {{common, lanes_reduce(total * exponential(peak - common), lanes, Sum())}};
    }
};

__device__ inline Pack<A, 2> peak_and_total(const T* x, const Line& line) {
    Exponentials sum;
    line.read({x}, [&](Index, Index, Values* in) { sum.add(in[0]); });
    return sum.of_all(line.lanes);
}

// cuDNN gives a line of -inf zeros, and loses a logarithm's digits to a large maximum. Its first cell tells.
__device__ inline bool is_sound(A x, A y, bool logarithm) { return logarithm ? magnitude(x - y) < 64 : x > -INF || y != 0; }

// If it `repairs`, y holds cuDNN's result, and only the doubtful lines are computed.
KERNEL __launch_bounds__(1024) softmax_forward(const T* x, T* y, bool logarithm, bool repairs, Index lines, Index length, Index inner, int lanes) {
    Line line(lines, length, inner, lanes);
    if (repairs && line.length && is_sound(x[line.first], y[line.first], logarithm)) line.length = 0;
    auto found = peak_and_total(x, line);
    A peak = found[0], log_total = log(found[1]), share = 1 / found[1];
    line.read({x}, [&](Index, Index offset, Values* in) {
        Values& values = in[0];
        UNROLL for (int i = 0; i < VEC; i++)
            values[i] = logarithm ? values[i] - peak - log_total : exponential(values[i] - peak) * share;
        store(y + offset, values);
    });
}

KERNEL __launch_bounds__(1024) softmax_backward(const T* y, const T* gy, T* gx, bool logarithm, Index lines, Index length, Index inner, int lanes) {
    Line line(lines, length, inner, lanes);
    A total = 0;
    line.read({y, gy}, [&](Index, Index, Values* in) {
        UNROLL for (int i = 0; i < VEC; i++) total += logarithm ? in[1][i] : in[0][i] * in[1][i];
    });
    total = lanes_reduce(total, lanes, Sum());
    line.read({y, gy}, [&](Index, Index offset, Values* in) {
        Values &values = in[0], &g = in[1];
        UNROLL for (int i = 0; i < VEC; i++)
            g[i] = logarithm ? g[i] - exponential(values[i]) * total : values[i] * (g[i] - total);
        store(gx + offset, g);
    });
}

// One block. `sums` is (2, count): losses, and labels that count. A `divisor` of 0 stands for the latter's number.
__device__ inline void write_mean(const A* sums, Index count, Index divisor, A* loss, A* scale) {
    A total = 0, counted = 0;
    for (Index at = threadIdx.x; at < count; at += blockDim.x) total += sums[at], counted += sums[count + at];
    total = lanes_reduce(total, blockDim.x, Sum());
    counted = lanes_reduce(counted, blockDim.x, Sum());
    if (threadIdx.x) return;
    *scale = 1 / (divisor ? A(divisor) : fmax(counted, A(1)));
    *loss = total * *scale;
}

// `rows` has a cell for each line in each of its rows: the loss; 1 if the label counts; the maximum; and the log of the
// total. Then come the labels, since t may be refilled before backward, and last their weights if there are any.
constexpr int LABELS_ROW = 4, WEIGHTS_ROW = LABELS_ROW + (sizeof(Label) > sizeof(A) ? 2 : 1);

__device__ inline void save_line(A* rows, Index lines, Index number, const A (&results)[LABELS_ROW], Index label, bool is_weighted, A weight) {
    UNROLL for (int i = 0; i < LABELS_ROW; i++) rows[i * lines + number] = results[i];
    reinterpret_cast<Label*>(rows + LABELS_ROW * lines)[number] = Label(label);
    if (is_weighted) rows[WEIGHTS_ROW * lines + number] = weight;
}

// If x is `normalized`, it holds log-probabilities already, and a thread takes a line.
// A single block may be given `mean` and `scale`, and then writes those too.
KERNEL __launch_bounds__(1024) cross_entropy_rows(const T* x, const Label* t, const T* weights, A* rows, bool normalized, Index ignore, Index* fault, Index divisor, A* mean, A* scale, Index lines, Index length, Index inner, int lanes) {
    Line line(lines, length, inner, lanes);
    A peak = 0, log_total = 0;
    if (!normalized) {
        auto found = peak_and_total(x, line);
        peak = found[0], log_total = log(found[1]);
    }
    if (line.number < lines && !line.lane) {
        Index label = t[line.number];
        A loss = 0, weight = 0;
        if (label != ignore && (label < 0 || label >= length)) {
            report_index(fault, label, length);
            loss = weight = NOT_A_NUMBER;
        } else if (label != ignore) {
            weight = weights ? A(weights[label]) : A(1);
            loss = weight * (log_total - (A(x[line.first + label * inner]) - peak));
        }
        A results[] = {loss, A(label != ignore), peak, log_total};
        save_line(rows, lines, line.number, results, label, weights != nullptr, weight);
    }
    if (!mean) return;
    __syncthreads();
    write_mean(rows, lines, divisor, mean, scale);
}

KERNEL __launch_bounds__(1024) cross_entropy_mean(const A* sums, Index count, Index divisor, A* loss, A* scale) {
    write_mean(sums, count, divisor, loss, scale);
}

// With a `scale`, gy is one number; without, it has one for each line. gx may be x.
KERNEL __launch_bounds__(1024) cross_entropy_backward(const T* x, const A* rows, const A* gy, const A* scale, T* gx, bool is_weighted, Index lines, Index length, Index inner, int lanes) {
    Line line(lines, length, inner, lanes, inner > 1);
    if (line.number >= lines) return;
    const A* row = rows + line.number;
    Index label = reinterpret_cast<const Label*>(rows + LABELS_ROW * lines)[line.number];
    A weight = row[(is_weighted ? WEIGHTS_ROW : 1) * lines], peak = row[2 * lines], log_total = row[3 * lines];
    if (weight != 0 && (label < 0 || label >= length)) weight = NOT_A_NUMBER;
    A factor = weight * (scale ? *gy * *scale : gy[line.number]);
    line.read({x}, [&](Index at, Index offset, Values* in) {
        Values& values = in[0];
        int hot = label >= at && label < at + VEC ? label - at : -1;
        UNROLL for (int i = 0; i < VEC; i++)
            values[i] = weight == 0 ? 0 : factor * (exponential(values[i] - peak - log_total) - (i == hot));
        store(gx + offset, values);
    });
}
