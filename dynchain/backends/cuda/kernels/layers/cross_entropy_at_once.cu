// `cross_entropy_rows` and `cross_entropy_backward` in one, for a mean. A line's second reading is from the cache.
#include "layers/softmax.cu"

// gx may be x.
KERNEL __launch_bounds__(1024) cross_entropy_at_once(const T* x, const Label* t, const T* weights, const A* gy, const A* scale, A* rows, T* gx, Index ignore, Index* fault, Index lines, Index length, Index inner, int lanes) {
    Line line(lines, length, inner, lanes);
    Index label = line.length ? t[line.number] : ignore;
    bool counts = label != ignore, is_valid = label >= 0 && label < length;
    A score = counts && is_valid ? A(x[line.first + label * inner]) : 0;
    A weight = !counts ? A(0) : !is_valid ? A(NOT_A_NUMBER) : weights ? A(weights[label]) : A(1);
    auto found = peak_and_total(x, line);
    __syncthreads();  // The score has been read.
    A peak = found[0], log_total = log(found[1]);
    if (line.length && !line.lane) {
        if (counts && !is_valid) report_index(fault, label, length);
        A results[] = {counts ? weight * (log_total - (score - peak)) : 0, A(counts), weight, peak, log_total};
        UNROLL for (int i = 0; i < 5; i++) rows[i * lines + line.number] = results[i];
    }
    write_gradient(x, gx, line, label, weight, weight * (*gy * *scale), peak, log_total);
}
