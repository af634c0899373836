/* Matrix products on packed weights. Decoding is bound by memory bandwidth, so each weight is read from memory once
 * and used for every row while it is in the CPU's cache. */
#include "kernel.h"
#include "simd.h"

#define VECTORS (PANEL / LANES)
#define TILE 6   /* The sums of this many rows fit in registers together. */
#define BLOCK 96 /* The inputs of this many rows stay in the CPU's cache together. */

static long panels_of(long outputs) { return (outputs + PANEL - 1) / PANEL; }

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

/* `rows` and `type` are constants at every call, so the loops unroll and the sums live in registers. */
INLINE void tile(const Linear *job, long panel, long row, const char *prefetch, long prefetch_step, const int rows,
                 const WeightType type) {
    const long inputs = job->inputs, step = PANEL * (type == FLOAT32 ? 4 : 2);
    const char *weights = job->packed + panel * inputs * step;
    const float *x = job->x + row * inputs;
    vec sums[TILE][VECTORS], w[VECTORS];
    UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < VECTORS; v++) sums[r][v] = splat(0);

    for (long input = 0; input < inputs; input++, weights += step, prefetch += prefetch_step) {
        __builtin_prefetch(prefetch, 0, 2);
        UNROLL for (int v = 0; v < VECTORS; v++) {
            if (type == FLOAT32) w[v] = load(weights + v * sizeof(vec));
            else if (type == FLOAT16) w[v] = load_float16(weights + v * sizeof(vec) / 2);
            else if (v < VECTORS / 2) w[v] = (vec)((bits)load(weights + v * sizeof(vec)) << 16);
            else w[v] = (vec)((bits)load(weights + (v - VECTORS / 2) * sizeof(vec)) & 0xFFFF0000);
        }
        UNROLL for (int r = 0; r < rows; r++) {
            vec value = splat(x[r * inputs + input]);
            UNROLL for (int v = 0; v < VECTORS; v++) sums[r][v] = fmadd(value, w[v], sums[r][v]);
        }
    }

    UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < VECTORS; v++) {
        const long column = panel * PANEL + v * LANES, left = job->outputs - column;
        const long at = (row + r) * job->outputs + column;
        vec result = sums[r][v];
        if (left <= 0) continue;
        if (job->bias) result += load_some(job->bias + column, left, 0);
        if (job->residual) result += load_some(job->residual + at, left, 0);
        store_some(job->out + at, result, left);
    }
}

#define TILE_OF(rows)                                                                 \
    case rows:                                                                        \
        if (job->type == FLOAT32) tile(job, panel, row, prefetch, prefetch_step, rows, FLOAT32); \
        else if (job->type == FLOAT16) tile(job, panel, row, prefetch, prefetch_step, rows, FLOAT16); \
        else tile(job, panel, row, prefetch, prefetch_step, rows, BFLOAT16);                      \
        break;

VECTORISED static void linear_part(const void *shared, long part, long parts) {
    const Linear *job = shared;
    const long panels = panels_of(job->outputs), step = PANEL * (job->type == FLOAT32 ? 4 : 2);
    const long blocks = (job->rows + BLOCK - 1) / BLOCK;
    for (long block = 0; block < blocks; block++) {
        const long first = job->rows * block / blocks, count = job->rows * (block + 1) / blocks - first;
        const long tiles = (count + TILE - 1) / TILE, prefetch_step = (step + tiles - 1) / tiles;
        for (long panel = panels * part / parts; panel < panels * (part + 1) / parts; panel++) {
            for (long t = 0; t < tiles; t++) {
                /* Each tile prefetches its share of the next panel, so that memory is busy while we compute. */
                const char *prefetch = job->packed + job->inputs * ((panel + 1) * step + t * prefetch_step);
                const long row = first + count * t / tiles;
                switch (first + count * (t + 1) / tiles - row) {
                    TILE_OF(1) TILE_OF(2) TILE_OF(3) TILE_OF(4) TILE_OF(5) TILE_OF(6)
                }
            }
        }
    }
}

void linear(const Linear *job) {
    const long panels = panels_of(job->outputs), parts = thread_count() * (panels > 256 ? 8 : 2);
    in_parallel(linear_part, job, parts < panels ? parts : panels);
}
