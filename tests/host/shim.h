// Just enough of CUDA C++ for g++ to compile a kernel's unchanged source. threads.cpp runs the threads.
#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __grid_constant__
#define __shared__ static

struct TensorMap { long long cells[16]; };
struct Dim { unsigned x, y, z; };
extern "C" {
extern Dim threadIdx, blockIdx, blockDim, gridDim;
void __syncthreads();
void __syncwarp(unsigned mask = ~0u);
unsigned long long exchange_in_warp(unsigned long long value, int from_lane);
}

template <class To, class From> inline To bits_as(From x) {
    To y{};
    __builtin_memcpy(&y, &x, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
    return y;
}
inline float __uint_as_float(unsigned x) { return bits_as<float>(x); }
inline unsigned __float_as_uint(float x) { return bits_as<unsigned>(x); }
inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline void __threadfence() {}
template <class T> inline T __ldg(const T* p) { return *p; }
template <class T> inline T __ldcg(const T* p) { return *p; }
template <class T> inline T min(T a, T b) { return a < b ? a : b; }
template <class T> inline T max(T a, T b) { return a > b ? a : b; }

template <class T> inline T __shfl_sync(unsigned, T x, int lane) {
    return bits_as<T>(exchange_in_warp(bits_as<unsigned long long>(x), lane));
}
template <class T> inline T __shfl_xor_sync(unsigned m, T x, int step) { return __shfl_sync(m, x, threadIdx.x % 32 ^ step); }
template <class T> inline T __shfl_down_sync(unsigned m, T x, int step) { return __shfl_sync(m, x, threadIdx.x % 32 + step); }

// One thread runs at a time, so plain updates are atomic.
template <class T, class V> inline T atomicAdd(T* p, V x) { T old = *p; *p = old + x; return old; }
template <class T, class V> inline T atomicMax(T* p, V x) { T old = *p; *p = max<T>(old, x); return old; }
template <class T, class V> inline T atomicMin(T* p, V x) { T old = *p; *p = min<T>(old, x); return old; }
template <class T, class V> inline T atomicExch(T* p, V x) { T old = *p; *p = x; return old; }

struct half {
    _Float16 value;
    half() = default;
    half(float x) : value(x) {}
    operator float() const { return value; }
};

#define UNARY(name) \
    inline float name(float x) { return __builtin_##name##f(x); } \
    inline double name(double x) { return __builtin_##name(x); }
#define BINARY(name) \
    inline float name(float a, float b) { return __builtin_##name##f(a, b); } \
    inline double name(double a, double b) { return __builtin_##name(a, b); }
UNARY(exp) UNARY(exp2) UNARY(expm1) UNARY(log) UNARY(log2) UNARY(log10) UNARY(log1p) UNARY(sqrt) UNARY(fabs)
UNARY(sin) UNARY(cos) UNARY(tan) UNARY(asin) UNARY(acos) UNARY(atan) UNARY(sinh) UNARY(cosh) UNARY(tanh) UNARY(atanh)
UNARY(floor) UNARY(ceil) UNARY(trunc) UNARY(rint) UNARY(round) UNARY(erf) UNARY(erfc) UNARY(lgamma) UNARY(tgamma)
BINARY(pow) BINARY(fmod) BINARY(atan2) BINARY(fmax) BINARY(fmin) BINARY(copysign)
#undef UNARY
#undef BINARY
inline float __expf(float x) { return exp(x); }
inline float __fdividef(float a, float b) { return a / b; }
inline float __fadd_rn(float a, float b) { return a + b; }
inline double __dadd_rn(double a, double b) { return a + b; }
inline float fmaf(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
#define memcpy __builtin_memcpy
inline float __logf(float x) { return log(x); }
template <class T> inline bool isnan(T x) { return x != x; }
template <class T> inline bool isinf(T x) { return __builtin_isinf(x); }
template <class T> inline bool isfinite(T x) { return __builtin_isfinite(x); }
template <class T> inline T sinpi(T x) { return x == int(x) ? 0 : __builtin_sinl(x * 3.14159265358979323846L); }
template <class T> inline T cospi(T x) { return sinpi(x + 0.5L); }
template <class T> inline T rsqrt(T x) { return 1 / sqrt(x); }

// CUDA's math library has these, and C's does not.
template <class T> inline T normcdf(T x) { return erfc(-double(x) / sqrt(2.0)) / 2; }
template <class T> inline T erfcx(T x) {
    long double v = x;
    if (v < 100) return __builtin_expl(v * v) * __builtin_erfcl(v);
    return (1 - 0.5 / (v * v) + 0.75 / (v * v * v * v)) / (v * 1.7724538509055160273L);
}
template <class T> inline T erfcinv(T y) {
    if (!(y > 0 && y < 2)) return y == 0 ? __builtin_inf() : y == 2 ? -__builtin_inf() : __builtin_nan("");
    long double low = -30, high = 30;
    for (int i = 0; i < 90; i++) (__builtin_erfcl((low + high) / 2) > y ? low : high) = (low + high) / 2;
    return low;
}
template <class T> inline T erfinv(T y) { return erfcinv(1 - double(y)); }
template <class T> inline T normcdfinv(T p) { return -sqrt(2.0) * erfcinv(2 * double(p)); }

// For each kernel: a function that calls it with arguments given by address, and its parameters' sizes and alignments.
template <int... I> struct Positions {};
template <class... A, int... I> inline void call_with(void (*kernel)(A...), void** args, Positions<I...>) {
    kernel(*static_cast<A*>(args[I])...);
}
template <class... A> inline void call_with(void (*kernel)(A...), void** args) {
    call_with(kernel, args, Positions<__integer_pack(int(sizeof...(A)))...>{});
}
template <class... A> inline const int* layout_of(void (*)(A...)) {
    static const int layout[] = {int(sizeof...(A)), int(sizeof(A))..., int(alignof(A))...};
    return layout;
}
#define EXPORT(name) \
    extern "C" void name##_call(void** args) { call_with(name, args); } \
    extern "C" const int* name##_layout() { return layout_of(name); }

// mma.sync, with all of float32's digits. In each group of four threads, the words of a row or a column go round twice.
template <class W> inline void mma(float (&c)[4], unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b0, unsigned b1) {
    struct Cells { W at[8 / sizeof(W)]; };
    using Words = unsigned long long;
    int lane = threadIdx.x % 32;
    auto of = [](unsigned low, unsigned high, int from) { return bits_as<Cells>(exchange_in_warp(Words(high) << 32 | low, from)); };
    for (int member = 0; member < 4; member++) {
        Cells rows[] = {of(a0, a2, lane / 4 * 4 + member), of(a1, a3, lane / 4 * 4 + member)};
        Cells columns[] = {of(b0, b1, lane % 4 * 8 + member), of(b0, b1, lane % 4 * 8 + 4 + member)};
        for (int i = 0; i < 4; i++)
            for (int k = 0; k < 8 / sizeof(W); k++) c[i] += float(rows[i / 2].at[k]) * float(columns[i % 2].at[k]);
    }
}
