// Opens every kernel. It includes no CUDA header, because parsing those takes longer than compiling most kernels.

using Index = long long;

// 16-bit floats are for storage only: they convert to float to be computed with.
#ifdef __CUDACC__
struct half {
    unsigned short bits;
    half() = default;
    __device__ half(float x) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x)); }
    __device__ operator float() const {
        float x;
        asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
        return x;
    }
};
#endif

struct bfloat16 {
    unsigned short bits;
    bfloat16() = default;
    __device__ bfloat16(float x) {
#if __CUDA_ARCH__ >= 800
        asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x));
#else
        unsigned word = __float_as_uint(x);
        bits = x != x ? 0x7fff : (word + 0x7fff + ((word >> 16) & 1)) >> 16;
#endif
    }
    __device__ operator float() const { return __uint_as_float(unsigned(bits) << 16); }
};

#if __CUDA_ARCH__ >= 800
// Unlike the conversion of one number, this does not wait for the unit that exponentials and quotients need.
__device__ inline unsigned bfloat16_pair(float low, float high) {
    unsigned pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}
#endif

template <class V> constexpr bool IS_BFLOAT16 = false;
template <> constexpr bool IS_BFLOAT16<bfloat16> = true;

// Acc<T> is the type that T values are computed and summed in.
template <class T> struct Widened { using type = T; };
template <> struct Widened<half> { using type = float; };
template <> struct Widened<bfloat16> { using type = float; };
template <class T> using Acc = typename Widened<T>::type;

#define INF __uint_as_float(0x7f800000u)
#define NOT_A_NUMBER __uint_as_float(0x7fffffffu)
#define UNROLL _Pragma("unroll")
#define KERNEL extern "C" __global__ void

// N neighbouring elements, moved by one instruction. Their address must be a multiple of their size, up to 16 bytes.
template <class T, int N> struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
    T at[N];
    __device__ T& operator[](int i) { return at[i]; }
    __device__ const T& operator[](int i) const { return at[i]; }
};

template <int BYTES> struct Word { using type = Pack<char, BYTES>; };
template <> struct Word<2> { using type = unsigned short; };
template <> struct Word<4> { using type = unsigned; };
#ifdef __CUDACC__
template <> struct Word<8> { using type = uint2; };
template <> struct Word<16> { using type = uint4; };
template <> struct Word<32> { using type = Pack<uint4, 2>; };
template <> struct Word<64> { using type = Pack<uint4, 4>; };
template <> struct Word<128> { using type = Pack<uint4, 8>; };
#endif

// Going through a built-in word keeps the compiler from splitting the access.
template <class T, int N> union PackBits {
    Pack<T, N> pack;
    typename Word<sizeof(T) * N>::type word;
};

// N elements from `from`, widened for computing.
template <int N, class T> __device__ inline Pack<Acc<T>, N> load(const T* from) {
    PackBits<T, N> raw;
    raw.word = *reinterpret_cast<const decltype(raw.word)*>(from);
    Pack<Acc<T>, N> values;
    UNROLL for (int i = 0; i < N; i++) values[i] = raw.pack[i];
    return values;
}

template <int N, class T, class V> __device__ inline void store(T* to, const Pack<V, N>& values) {
    PackBits<T, N> raw;
#if __CUDA_ARCH__ >= 800
    if constexpr (IS_BFLOAT16<T> && N % 2 == 0) {
        PackBits<unsigned, N / 2> pairs;
        UNROLL for (int i = 0; i < N; i += 2) pairs.pack[i / 2] = bfloat16_pair(values[i], values[i + 1]);
        raw.word = pairs.word;
    } else
#endif
    UNROLL for (int i = 0; i < N; i++) raw.pack[i] = T(Acc<T>(values[i]));
    *reinterpret_cast<decltype(raw.word)*>(to) = raw.word;
}

// Precedes all use of memory in a kernel, which a graph may then launch while the one before still runs. See runtime/seams.py.
__device__ inline void wait_for_the_kernel_before() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Once all blocks have said so, or have ended, that next kernel is launched and runs up to its wait.
__device__ inline void let_the_next_kernel_in() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

__device__ inline Index thread_index() { return Index(blockIdx.x) * blockDim.x + threadIdx.x; }

// Unlike fmax and fmin, these pass NaN on.
template <class T> __device__ inline T maximum(T a, T b) { return a >= b || a != a ? a : b; }
template <class T> __device__ inline T minimum(T a, T b) { return a <= b || a != a ? a : b; }
#if __CUDA_ARCH__ >= 800
// One instruction in place of four, which sets the pace of a rectifier inside a product or a convolution.
template <> __device__ inline float maximum(float a, float b) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}
template <> __device__ inline float minimum(float a, float b) {
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}
#endif
template <class T> __device__ inline T magnitude(T x) { return x <= 0 ? T(0) - x : x; }
template <class T> __device__ inline T sigmoid(T x) { return T(1) / (T(1) + exp(-x)); }
template <class T> __device__ inline T softplus(T x) { return maximum(x, T(0)) + log1p(exp(-magnitude(x))); }

// Division and powers, as NumPy defines them for floats and for integers.
template <class T> constexpr bool IS_INTEGER = T(0.5) == T(0);

template <class T> __device__ inline T quotient(T a, T b) { return IS_INTEGER<T> && b == 0 ? T(0) : T(a / b); }

template <class T> __device__ inline T floor_quotient(T a, T b) {
    if constexpr (IS_INTEGER<T>) {
        return b == 0 ? 0 : a / b - (a % b != 0 && (a < 0) != (b < 0));
    } else {
        if (b == 0) return a / b;
        T remainder = fmod(a, b);
        return rint((a - remainder) / b) - (remainder != 0 && (remainder < 0) != (b < 0));
    }
}

template <class T> __device__ inline T power(T base, T exponent) {
    if constexpr (IS_INTEGER<T>) {
        T result = 1;
        for (Index left = exponent; left > 0; left >>= 1) {
            if (left & 1) result *= base;
            if (left > 1) base *= base;
        }
        return result;
    } else {
        return pow(base, exponent);
    }
}

// Leaves word of an index outside [0, limit) for the host, which raises when it next waits. See backends/faults.py.
__device__ inline void report_index(Index* fault, Index value, Index limit) {
    fault[1] = value;
    fault[2] = limit;
    fault[0] = 1;
    float* flags = reinterpret_cast<float*>(fault[3]);
    flags[0] = flags[1] = 1;
}
