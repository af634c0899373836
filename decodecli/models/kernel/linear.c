/* Matrix products on packed weights. Decoding is bound by memory bandwidth, so each weight is read from memory once
 * and used for every row while it is in the CPU's cache. */
#include "kernel.h"
#include "simd.h"

static void pack_panel(const void *shared, long panel, long panels) {
    const Pack job = *(const Pack *)shared;
    const long size = job.type == FLOAT32 ? 4 : 2, left = job.outputs - panel * PANEL, columns = left < PANEL ? left : PANEL;
    char *to = job.packed + panel * job.inputs * PANEL * size;
    if (columns < PANEL) memset(to, 0, job.inputs * PANEL * size);
    for (long input = 0; input < job.inputs; input++, to += PANEL * size) {
        const char *from = job.source + panel * PANEL * job.output_stride + input * job.input_stride;
        for (long column = 0; column < columns; column++, from += job.output_stride) {
            if (job.type == BFLOAT16) memcpy(to + column % 8 * 4 + column / 8 * 2, from, 2);
            else if (job.type == FLOAT16) memcpy(to + column * 2, from, 2);
            else memcpy(to + column * 4, from, 4);
        }
    }
}

void pack(const Pack *job) { in_parallel(pack_panel, job, panels_of(job->outputs)); }

INLINE vec load_weights(const char *from, int vector, const WeightType type) {
    const int half = PANEL / LANES / 2;
    if (type == FLOAT32) return load(from + vector * sizeof(vec));
    if (type == FLOAT16) return load_float16(from + vector * sizeof(vec) / 2);
    const bits pairs = (bits)load(from + vector % half * sizeof(vec));
    return (vec)(vector < half ? pairs << 16 : pairs & 0xFFFF0000);
}

#define GROUP 1
#include "linear_part.h"

VECTORISED static void linear_part(const void *job, long part, long parts) { multiply_part(job, part, parts); }

static void (*part_for_batches)(const void *, long, long) = linear_part;

int use_avx512(int wanted) {
#if defined(__x86_64__)
    const int has_it = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw");
    part_for_batches = wanted && has_it ? linear_part_avx512 : linear_part;
#endif
    return part_for_batches != linear_part;
}

void linear(const Linear *job) {
    const long panels = panels_of(job->outputs), parts = thread_count() * (panels > 256 ? 8 : 2);
    /* A single tile of rows is bound by memory, which is read fastest one panel at a time. */
    in_parallel(job->rows > TILE ? part_for_batches : linear_part, job, parts < panels ? parts : panels);
}
