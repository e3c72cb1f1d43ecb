// Stockham's FFT along the middle axis of dense (outer, length, inner) arrays, with all its passes in shared memory.
// Parameters: T; CELLS, which a block can hold. It takes `width` lines, which lie side by side there.
constexpr int THREADS = 256;

struct alignas(2 * sizeof(T)) Complex { T real, imag; };
__device__ inline Complex times(Complex a, Complex b) { return {a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real}; }

// A thread joins RADIX transforms of length `done` at one frequency. `roots` has the powers of the root of order `length`.
template <int RADIX> __device__ inline void join(const Complex* x, Complex* y, const Complex* roots, int length, int width, int done) {
    int part = length / RADIX;
    Complex own_roots[RADIX];
    UNROLL for (int r = 0; r < RADIX; r++) own_roots[r] = roots[r * part];
    for (unsigned i = threadIdx.x; i < part * width; i += THREADS) {
        unsigned j = i / width, frequency = j % done;
        Complex terms[RADIX];
        UNROLL for (int r = 0; r < RADIX; r++) {
            terms[r] = x[i + r * part * width];
            if (r && frequency) terms[r] = times(terms[r], roots[r * frequency * (part / done)]);
        }
        UNROLL for (int k = 0; k < RADIX; k++) {
            Complex sum = terms[0];
            UNROLL for (int r = 1; r < RADIX; r++) {
                Complex term = r * k % RADIX ? times(terms[r], own_roots[r * k % RADIX]) : terms[r];
                sum.real += term.real, sum.imag += term.imag;
            }
            y[i + ((j - frequency) * (RADIX - 1) + k * done) * width] = sum;
        }
    }
}

// `radices` has those of the passes as its decimal digits, the first one last.
KERNEL __launch_bounds__(THREADS) fourier_in_a_block(const T* x_real, const T* x_imag, T* y_real, T* y_imag, Index lines, int length, Index inner,
                                                     int width, Index radices, T sign, T scale) {
    __shared__ Complex cells[2][CELLS], roots[CELLS / 2];
    __shared__ Index starts[THREADS];
    Index first = Index(blockIdx.x) * width, line = first + threadIdx.x;
    starts[threadIdx.x] = line < lines ? line / inner * length * inner + line % inner : -1;
    for (int j = threadIdx.x; j < length; j += THREADS) roots[j] = {cospi(T(2 * j) / length), sign * sinpi(T(2 * j) / length)};
    __syncthreads();
    auto each_cell = [&](auto visit) {  // In the order of the arrays.
        _Pragma("unroll 4") for (unsigned i = threadIdx.x; i < length * width; i += THREADS) {
            unsigned major = i / (inner > 1 ? width : length), minor = i - major * (inner > 1 ? width : length);
            unsigned j = inner > 1 ? major : minor, column = inner > 1 ? minor : major;
            visit(j * width + column, starts[column] >= 0, starts[column] + j * inner);
        }
    };
    Complex *x = cells[0], *y = cells[1];
    each_cell([&](int cell, bool exists, Index at) { x[cell] = exists ? Complex{x_real[at] * scale, x_imag[at] * scale} : Complex{}; });
    for (int done = 1; done < length; done *= radices % 10, radices /= 10) {
        __syncthreads();
#define JOIN(RADIX) if (radices % 10 == RADIX) join<RADIX>(x, y, roots, length, width, done);
        JOIN(8) JOIN(4) JOIN(2) JOIN(3) JOIN(5) JOIN(7)
        Complex* joined = y;
        y = x, x = joined;
    }
    __syncthreads();
    each_cell([&](int cell, bool exists, Index at) { if (exists) y_real[at] = x[cell].real, y_imag[at] = x[cell].imag; });
}
