/* Matrix products with AVX-512, whose 32 registers hold the sums of four panels. */
#include "kernel.h"

#if defined(__x86_64__)
#define AVX512
#include "simd.h"

#define GROUP 4

INLINE vec load_weights(const char *from, int vector, const WeightType type) {
    if (type == FLOAT32) return load(from);
    const __m256i narrow = _mm256_loadu_si256((const __m256i *)from);
    if (type == FLOAT16) return _mm512_cvtph_ps(narrow);
    /* Columns j and j + 8 share a word. Each is moved to the high half of its own word, above two zeros. */
#define LOW(word) (4 * word + 1) << 24 | 4 * word << 16 | 0x8080
#define HIGH(word) (4 * word + 3) << 24 | (4 * word + 2) << 16 | 0x8080
    const __m512i order = _mm512_setr_epi32(LOW(0), LOW(1), LOW(2), LOW(3), LOW(0), LOW(1), LOW(2), LOW(3),
                                            HIGH(0), HIGH(1), HIGH(2), HIGH(3), HIGH(0), HIGH(1), HIGH(2), HIGH(3));
    return (vec)_mm512_shuffle_epi8(_mm512_broadcast_i64x4(narrow), order);
}

#include "linear_part.h"

VECTORISED void linear_part_avx512(const void *job, long part, long parts) { multiply_part(job, part, parts); }
#endif
