// One pass of Stockham's FFT along the middle axis of dense (outer, length, inner) arrays. Parameters: T; RADIX.

// The powers of the root of unity of order RADIX.
struct Roots { double real[RADIX], imag[RADIX]; };

// A thread joins RADIX transforms of length `done` at one frequency. `turn` is the signed angle of a whole turn.
KERNEL fourier_pass(const T* x_real, const T* x_imag, T* y_real, T* y_imag, Index threads, Index length, Index inner, Index done, T turn, T scale, const Roots roots) {
    Index i = thread_index(), part = length / RADIX;
    if (i >= threads) return;
    Index line = i / inner, j = line % part, frequency = j % done, first = line / part * length * inner + i % inner;
    T real[RADIX], imag[RADIX];
    UNROLL for (int r = 0; r < RADIX; r++) {
        Index at = first + (j + r * part) * inner;
        real[r] = x_real[at] * scale, imag[r] = x_imag[at] * scale;
        if (r && frequency) {
            T angle = turn * (T(r * frequency) / T(done * RADIX)), c = cos(angle), s = sin(angle), old = real[r];
            real[r] = old * c - imag[r] * s, imag[r] = old * s + imag[r] * c;
        }
    }
    UNROLL for (int k = 0; k < RADIX; k++) {
        T sum_real = real[0], sum_imag = imag[0];
        UNROLL for (int r = 1; r < RADIX; r++) {
            T c = roots.real[r * k % RADIX], s = roots.imag[r * k % RADIX];
            sum_real += real[r] * c - imag[r] * s, sum_imag += real[r] * s + imag[r] * c;
        }
        Index at = first + ((j - frequency) * RADIX + frequency + k * done) * inner;
        y_real[at] = sum_real, y_imag[at] = sum_imag;
    }
}
