/* The kernel's operations. Arrays are contiguous float32 unless stated otherwise.
 *
 * Every output is summed in one fixed order by one thread, so a row's result never depends on the other rows
 * or on the number of threads.
 */
#include <stdint.h>

#define PANEL 16       /* This many output columns are packed and computed together. */
#define HEAD_STEP 32   /* Heads in the KV cache are padded with zeros to a multiple of this width. */
#define MAX_HEAD 512
#define MAX_THREADS 256

typedef enum { FLOAT32, BFLOAT16, FLOAT16 } WeightType; /* 16-bit weights are widened exactly, in registers. */

static inline long panels_of(long outputs) { return (outputs + PANEL - 1) / PANEL; }

typedef struct {
    const char *source; /* [outputs, inputs] with these strides, in bytes */
    long output_stride, input_stride;
    char *packed; /* [panels, inputs, PANEL]; in bfloat16, columns j and j + 8 share a 32-bit word */
    long outputs, inputs;
    WeightType type;
} Pack;

typedef struct {
    const float *x;        /* [rows, inputs] */
    const char *packed;    /* [panels, inputs, PANEL], as in Pack */
    const float *bias;     /* [outputs], or NULL */
    const float *residual; /* [rows, outputs], or NULL */
    float *out;            /* [rows, outputs] */
    long rows, inputs, outputs;
    WeightType type;
} Linear;

typedef struct {
    const float *qkv;     /* [rows, qkv_heads, width]: queries, then keys and values if there is a `slot_mapping` */
    float *keys, *values; /* [kv_heads, slots, padded width] */
    const int32_t *paths; /* The slot indices of all sequences, concatenated. */
    const int32_t *spans; /* [rows, 2]: the part of `paths` that each row attends to */
    const int32_t *slot_mapping; /* [rows]: the slot for each row's new key and value; or NULL */
    const float *bias;    /* [rows, heads, longest span] with the strides below, in floats; or NULL */
    float *out;           /* [rows, heads, width] */
    long rows, qkv_heads, heads, kv_heads, width, padded, slots, row_stride, head_stride;
    long window;      /* The sliding window, or 0 for none. */
    float scale, cap; /* A score is cap * tanh(scale * dot / cap) + bias. A cap of 0 means no cap. */
} Attention;

void pack(const Pack *job);
void linear(const Linear *job);
void linear_part_avx512(const void *job, long part, long parts);
/* Chooses whether `linear` uses AVX-512, which changes no bit of its results. Returns whether it now does. */
int use_avx512(int wanted);
void attend(const Attention *job);

/* RMSNorm, or LayerNorm with a bias. x, out: [rows, groups, width]; weight: [normed, width]. Other groups are copied. */
void norm(const float *x, const float *weight, const float *bias, float *out, long rows, long groups, long normed,
          long width, float epsilon);
/* Applies RoPE in place to the first 2 * half values of the first `rotated` heads of x [rows, heads, width].
 * cos_sin is [rows, 2, half]. */
void rotate(float *x, const float *cos_sin, long rows, long heads, long rotated, long width, long half);
void relu(const float *x, float *out, long count);
void gelu(const float *x, float *out, long count);
void exact_gelu(const float *x, float *out, long count);
/* x [rows, 2, width] holds the gate projection and then the up projection. */
void swiglu(const float *x, float *out, long rows, long width);
void geglu(const float *x, float *out, long rows, long width);
/* Writes the largest value, the log of the sum of e^(value - largest), and the entropy of the softmax. */
void moments(const float *values, long count, double out[3]);
/* Writes the indices of the `wanted` largest values above -inf, best first and stable. Returns how many it found. */
long top_k(const float *values, long count, int32_t *out, long wanted);

void set_threads(int count);
int thread_count(void);
/* Calls task(job, part, parts) once for each part, across the threads, and returns when all are done. */
void in_parallel(void (*task)(const void *job, long part, long parts), const void *job, long parts);
