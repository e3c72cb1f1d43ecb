// Indices that name rows, with the rules for the unusual ones. See ops/scatter.py.

constexpr Index IGNORED = -1, INVALID = -2;
// Stands in an index array for an index that was out of range, and has been reported already.
constexpr Index REPORTED = -0x7fffffffffffffffLL;

// The row that an index names, in as few instructions as the indices' type N allows.
template <bool WRAP, class N> __device__ inline N row_at(N value, N limit) {
    N row = WRAP && value < 0 ? value + limit : value;
    return (sizeof(N) == 4 ? unsigned(row) < unsigned(limit) : row >= 0 && row < limit) ? row : N(INVALID);
}
template <bool WRAP, class N> __device__ inline N row_at(N value, N limit, N ignore) {
    return value == ignore ? N(IGNORED) : row_at<WRAP>(value, limit);
}

template <class V> __device__ inline V spoiled() {
    if constexpr (IS_INTEGER<V>) return 0; else return NOT_A_NUMBER;
}

struct Lookup {
    const void* indices;
    Index* fault;
    Index itemsize, count, limit, ignore, wrap;

    // The row that the i-th index names, IGNORED or INVALID.
    __device__ Index operator()(Index i) const {
        Index value = itemsize == 8 ? static_cast<const Index*>(indices)[i] : static_cast<const int*>(indices)[i];
        Index row = wrap ? row_at<true>(value, limit, ignore) : row_at<false>(value, limit, ignore);
        if (row == INVALID && value != REPORTED) report_index(fault, value, limit);
        return row;
    }
};
