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
    void prefetch(const void* at) const { (void)*static_cast<const volatile char*>(at); }
    template <class T, class V> void stream(T* to, const Pack<V, 8>& values) const { store(to, values); }
    void release() const { __syncthreads(); }
    void wait() {
        for (int at = threadIdx.x; at < ROWS * WIDTH; at += THREADS) {
            int row = at / WIDTH, own = at % WIDTH, column = m.first_column(tile, own / BOX) + own % BOX;
            float sum = 0;
            for (int k = 0; k < m.inner; k++)
                sum += operand(m.a, A_ALONG_K, first_row + row, k) * operand(m.b, B_ALONG_K, column, k);
            if (HAS_BIAS && column < PIECES * m.columns) sum += m.bias[column];
            cells[cell_at(row, own / 8) + own % 8] = sum;
        }
        first_row += ROWS;
        __syncthreads();
    }
};

template <class Finish> inline void tile_product(const Matrices& m, Finish finish) {
    alignas(16) static H cells[ROWS * WIDTH];
    if (threadIdx.x >= THREADS) return;
    EACH_JOB(n) {
        int chunk, tile;
        m.find(n, chunk, tile);
        finish(Tile{m, cells, int(chunk * m.run * ROWS), tile}, chunk, tile);
    }
}
