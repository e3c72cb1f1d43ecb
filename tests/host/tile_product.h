// Stands for the part of tile_product.cuh that only Hopper can run. A tensor map is (address, width, height, step).
inline float operand(const TensorMap& matrix, bool along_k, Index outer, Index k) {
    const Index* map = matrix.cells;
    Index x = along_k ? k : outer, y = along_k ? outer : k;
    return x < map[1] && y < map[2] ? float(reinterpret_cast<const H*>(map[0])[y * map[3] + x]) : 0;
}

struct Tile {
    const Matrices& m;
    H* cells;
    int first_row, tile;
    const float* made;
    void (*make)(const void* state, int first_row);
    const void* state;
    void prefetch(const void* at) const { (void)*static_cast<const volatile char*>(at); }
    template <class T, class V> void stream(T* to, const Pack<V, 8>& values) const { store(to, values); }
    void release() const { __syncthreads(); }
    void wait() {
        if (HAS_PROLOGUE) make(state, first_row), __syncthreads();
        for (int at = threadIdx.x; at < ROWS * WIDTH; at += THREADS) {
            int row = at / WIDTH, own = at % WIDTH, column = m.first_column(tile, own / BOX) + own % BOX;
            float sum = 0;
            for (int k = 0; k < m.inner; k++)
                sum += (HAS_PROLOGUE ? made[row * m.inner + k] : operand(m.a[0], A_ALONG_K, first_row + row, k)) * operand(m.b, B_ALONG_K, column, k);
            if (HAS_BIAS && column < PIECES * m.columns) sum += m.bias[column];
            cells[cell_at(row, own / 8) + own % 8] = sum;
        }
        first_row += ROWS;
        __syncthreads();
    }
};

template <class Begin, class Finish> inline void tile_product(const Matrices& m, Begin begin, Finish finish) {
    alignas(16) static H cells[ROWS * WIDTH];
    static float made[HAS_PROLOGUE ? ROWS * 4096 : 1];
    auto make_rows = [&](int first_row) {
        for (int at = 4 * threadIdx.x; at < ROWS * m.inner; at += 4 * THREADS) {
            int row = first_row + at / m.inner, column = at % m.inner;
            Pack<float, 4> values[SOURCES];
            for (int i = 0; i < 4 * SOURCES; i++) values[i / 4][i % 4] = operand(m.a[i / 4], true, row, column + i % 4);
            begin(column, [&](auto send_for, auto apply) { apply(0, send_for(0), values); });
            const Index* map = m.a[HAS_PROLOGUE * SOURCES].cells;
            if (row < map[2]) store(reinterpret_cast<H*>(map[0]) + row * map[3] + column, values[0]);
            for (int i = 0; i < 4; i++) made[at + i] = H(values[0][i]);
        }
    };
    auto make = [](const void* state, int first_row) { (*static_cast<const decltype(make_rows)*>(state))(first_row); };
    if (threadIdx.x >= THREADS) return;
    EACH_JOB(n) {
        int chunk, tile;
        m.find(n, chunk, tile);
        finish(Tile{m, cells, int(chunk * m.run * ROWS), tile, made, make, &make_rows}, chunk, tile);
    }
}
