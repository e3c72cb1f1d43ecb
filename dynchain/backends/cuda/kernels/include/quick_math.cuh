// Cheaper functions for formulas whose results are rounded to 16 bits. Each is within 2e-5 of its own value.
namespace half_math {

__device__ inline float exp(float x) { return __expf(x); }

__device__ inline float reciprocal(float x) {
#ifdef __CUDACC__
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
#else
    return 1 / x;
#endif
}

__device__ inline float sigmoid(float x) { return reciprocal(1 + __expf(-x)); }

// The tail is exp(-x * x / 2) times a polynomial in 1 / (1 + 0.31 |x|), fitted for relative error up to |x| = 14.
__device__ inline float normcdf(float x) {
    float t = reciprocal(1 + 0.31f * fabs(x));
    float factor = ((-0.073938414f * t + 0.18047434f) * t + 0.015722498f) * t + 0.13343838f;
    float tail = ((factor * t + 0.12044016f) * t + 0.12386068f) * t * __expf(-0.5f * x * x);
    return x > 0 ? 1 - tail : tail;
}

}  // namespace half_math

namespace float_math {

// As above, to a few roundings. The library's takes twice the instructions, too many to keep up with memory.
__device__ inline float normcdf(float x) {
    constexpr float TERMS[] = {0.139054701f,  -0.272252232f, 0.201222777f, -0.044090312f,
                               0.11510738f, 0.115257837f,  0.136104375f, 0.135620922f};
    float size = minimum(fabs(x), 15.0f), t = __fdividef(1, 1 + 0.34f * size), factor = -0.0260254275f;
    UNROLL for (int i = 0; i < 8; i++) factor = factor * t + TERMS[i];
    float exponent = -0.5f * size * size, lost = fmaf(-0.5f * size, size, -exponent), tail = factor * t * ::exp(exponent);
    tail += tail * lost;
    return x > 0 ? 1 - tail : tail;
}

}  // namespace float_math

// Within two units in the last place, over the whole range. The exact ones branch, so a thread's elements take turns.
namespace step_math {

#ifdef __CUDACC__
__device__ inline float sqrt(float x) {
    asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

__device__ inline float quotient(float a, float b) {
    asm("div.full.ftz.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}
#else
using ::quotient, ::sqrt;
#endif

}  // namespace step_math
