/* The kernel's operations. Arrays are contiguous float32 unless said otherwise.
 *
 * Every output is summed in one fixed order by one thread, so a row's result never depends on the other rows
 * or on the number of threads.
 */
#include <stdint.h>

#define PANEL 16       /* output columns that are packed, and computed, together */
#define HEAD_STEP 32   /* cached heads are padded with zeros to a multiple of this */
#define MAX_HEAD 512
#define MAX_THREADS 256

typedef enum { FLOAT32, BFLOAT16, FLOAT16 } Stored; /* Narrow weights are widened in registers, which is exact. */

typedef struct {
    const char *source; /* [outputs, inputs] with these strides, in bytes */
    long output_stride, input_stride;
    char *packed; /* [panels, inputs, PANEL]; in bfloat16, columns j and j + 8 share a 32-bit word */
    long outputs, inputs;
    Stored stored;
} Pack;

typedef struct {
    const float *x;        /* [rows, inputs] */
    const char *packed;    /* as above */
    const float *bias;     /* [outputs], or NULL */
    const float *residual; /* [rows, outputs], or NULL */
    float *out;            /* [rows, outputs] */
    long rows, inputs, outputs;
    Stored stored;
} Linear;

typedef struct {
    const float *qkv;     /* [rows, given, width]: queries, and with `own` then keys and values */
    float *keys, *values; /* [kv_heads, slots, padded width] */
    const int32_t *paths; /* slots */
    const int32_t *spans; /* [rows, 2]: the part of `paths` that each row sees */
    const int32_t *own;   /* [rows]: the slot that each row fills first; or NULL */
    const float *bias;    /* [rows, heads, longest span] with the strides below, in floats; or NULL */
    float *out;           /* [rows, heads, width] */
    long rows, given, heads, kv_heads, width, padded, slots, row_stride, head_stride;
    long window;      /* 0 is none */
    float scale, cap; /* a score is cap * tanh(scale * dot / cap) + bias; a cap of 0 is none */
} Attention;

void pack(const Pack *job);
void linear(const Linear *job);
void attend(const Attention *job);

/* x and out [rows, groups, width]; weight [normed, width]. Further groups are copied. A bias makes it LayerNorm. */
void norm(const float *x, const float *weight, const float *bias, float *out, long rows, long groups, long normed,
          long width, float epsilon);
/* In place, on the first `rotated` heads of x [rows, heads, width]. turns is [rows, 2, half]: cosines, sines.
 * Only the first 2 * half numbers of a head turn. */
void rotate(float *x, const float *turns, long rows, long heads, long rotated, long width, long half);
void relu(const float *x, float *out, long count);
void gelu(const float *x, float *out, long count);
void exact_gelu(const float *x, float *out, long count);
/* x [rows, 2, width] holds the gate, then what it scales. */
void swiglu(const float *x, float *out, long rows, long width);
void geglu(const float *x, float *out, long rows, long width);
/* out: the largest value; the log of the sum of e^(value - largest); the softmax's entropy. */
void moments(const float *values, long count, double out[3]);
/* The positions of at most `wanted` largest values above -inf: best first, ties to the lowest. Returns how many. */
long leaders(const float *values, long count, int32_t *out, long wanted);

void set_threads(int count);
int thread_count(void);
/* Calls task(job, part, parts) once for each part, across the threads, and returns when all are done. */
void in_parallel(void (*task)(const void *job, long part, long parts), const void *job, long parts);
