/* The few vector operations that differ between AVX2, AVX-512 and NEON. Plain arithmetic uses the compiler's vector
 * types. A file gets AVX-512 by defining AVX512 first. */
#include <stdint.h>
#include <string.h>

#if defined(AVX512)
#include <immintrin.h>
#define LANES 16
#define VECTORISED __attribute__((target("avx512f,avx512bw")))
#elif defined(__x86_64__)
#include <immintrin.h>
#define LANES 8
/* Only functions with this attribute use AVX2, so the module can load on any processor and then check for it. */
#define VECTORISED __attribute__((target("avx2,fma,f16c")))
#elif defined(__aarch64__)
#include <arm_neon.h>
#define LANES 4
#define VECTORISED
#else
#error "the kernel is written for x86-64 and 64-bit Arm"
#endif

#define INLINE static inline __attribute__((always_inline)) VECTORISED
#define UNROLL _Pragma("GCC unroll 16")

typedef float vec __attribute__((vector_size(4 * LANES)));
typedef uint32_t bits __attribute__((vector_size(4 * LANES)));

#if defined(AVX512)
INLINE vec splat(float x) { return _mm512_set1_ps(x); }
INLINE vec fmadd(vec a, vec b, vec c) { return _mm512_fmadd_ps(a, b, c); }
INLINE vec vec_max(vec a, vec b) { return _mm512_max_ps(a, b); }
#elif defined(__x86_64__)
INLINE vec splat(float x) { return _mm256_set1_ps(x); }
INLINE vec fmadd(vec a, vec b, vec c) { return _mm256_fmadd_ps(a, b, c); }
INLINE vec vec_max(vec a, vec b) { return _mm256_max_ps(a, b); } /* A NaN in b is propagated. */
INLINE vec load_float16(const void *from) { return _mm256_cvtph_ps(_mm_loadu_si128(from)); }
INLINE vec sum_each(const vec v[LANES]) {
    vec low = _mm256_hadd_ps(_mm256_hadd_ps(v[0], v[1]), _mm256_hadd_ps(v[2], v[3]));
    vec high = _mm256_hadd_ps(_mm256_hadd_ps(v[4], v[5]), _mm256_hadd_ps(v[6], v[7]));
    return _mm256_permute2f128_ps(low, high, 0x20) + _mm256_permute2f128_ps(low, high, 0x31);
}
#else
INLINE vec splat(float x) { return vdupq_n_f32(x); }
INLINE vec fmadd(vec a, vec b, vec c) { return vfmaq_f32(c, a, b); }
INLINE vec vec_max(vec a, vec b) { return vmaxq_f32(a, b); }
INLINE vec load_float16(const void *from) { return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from))); }
INLINE vec sum_each(const vec v[LANES]) { return vpaddq_f32(vpaddq_f32(v[0], v[1]), vpaddq_f32(v[2], v[3])); }
#endif

INLINE vec load(const void *from) {
    vec v;
    memcpy(&v, from, sizeof v);
    return v;
}

INLINE void store(float *to, vec v) { memcpy(to, &v, sizeof v); }

/* These two handle the end of a row, where fewer than LANES values may be left. */
INLINE vec load_some(const float *from, long left, float filler) {
    if (left >= LANES) return load(from);
    vec v = splat(filler);
    for (long i = 0; i < left; i++) v[i] = from[i];
    return v;
}

INLINE void store_some(float *to, vec v, long left) {
    if (left >= LANES) store(to, v);
    else for (long i = 0; i < left; i++) to[i] = v[i];
}

INLINE float sum(vec v) {
    float total = 0;
    for (int i = 0; i < LANES; i++) total += v[i];
    return total;
}

INLINE float reduce_max(vec v) {
    float peak = v[0];
    for (int i = 1; i < LANES; i++) peak = v[i] > peak ? v[i] : peak;
    return peak;
}

/* e^x = 2^n e^r with |r| <= ln(2) / 2, and e^r from its Taylor series. x is clamped to +-80; NaN stays NaN. */
INLINE vec exponential(vec x) {
    x = -vec_max(splat(-80), -vec_max(splat(-80), x));
    const float rounder = 12582912; /* Adding 1.5 * 2^23 leaves the nearest integer in the low bits. */
    vec rounded = fmadd(x, splat(1.44269504f), splat(rounder)), n = rounded - rounder;
    vec r = fmadd(n, splat(2.12194440e-4f), fmadd(n, splat(-0.693359375f), x)); /* ln 2 is split into two parts. */
    static const float series[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1, 1};
    vec e = splat(1.f / 5040);
    UNROLL for (int i = 0; i < 7; i++) e = fmadd(e, r, splat(series[i]));
    return e * (vec)(((bits)rounded + 127) << 23);
}
