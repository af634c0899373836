/* One thread's part of a matrix product, for one instruction set. The including file defines:
 *
 *   GROUP          how many panels are multiplied together
 *   load_weights   which widens one vector of a panel's row to float32
 *
 * Each output is the same chain of fused multiply-adds whatever the width of a vector, so the bits are the same too. */
#define VECTORS (PANEL / LANES)
#define TILE 6   /* The sums of this many rows and one group fit in registers together. */
#define BLOCK 96 /* The inputs of this many rows stay in the CPU's cache together. */

/* Adds the bias and the residual. If this were inlined, the compiler would keep some of a tile's sums in memory. */
__attribute__((noinline)) VECTORISED static void finish_row(const Linear *job, long row, long first, const float *products) {
    for (long column = first; column < first + GROUP * PANEL && column < job->outputs; column += LANES) {
        const long left = job->outputs - column, at = row * job->outputs + column;
        vec result = load(products + (column - first));
        if (job->bias) result += load_some(job->bias + column, left, 0);
        if (job->residual) result += load_some(job->residual + at, left, 0);
        store_some(job->out + at, result, left);
    }
}

/* `rows` and `type` are constants at every call, so the loops unroll and the sums live in registers. */
INLINE void tile(const Linear *job, long first_panel, long row, const char *prefetch, long prefetch_step, const int rows,
                 const WeightType type) {
    const long inputs = job->inputs, step = PANEL * (type == FLOAT32 ? 4 : 2), last_panel = panels_of(job->outputs) - 1;
    const float *x = job->x + row * inputs;
    const char *panels[GROUP];
    vec sums[TILE][GROUP * VECTORS], w[GROUP * VECTORS];
    /* A group that reaches past the last panel repeats that panel, and those sums are not stored. */
    UNROLL for (int p = 0; p < GROUP; p++) {
        panels[p] = job->packed + (first_panel + p < last_panel ? first_panel + p : last_panel) * inputs * step;
    }
    UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < GROUP * VECTORS; v++) sums[r][v] = splat(0);

    for (long input = 0; input < inputs; input++, prefetch += prefetch_step) {
        UNROLL for (int line = 0; line < (GROUP + 1) / 2; line++) __builtin_prefetch(prefetch + 64 * line, 0, 2);
        UNROLL for (int p = 0; p < GROUP; p++) {
            UNROLL for (int v = 0; v < VECTORS; v++) w[p * VECTORS + v] = load_weights(panels[p] + input * step, v, type);
        }
        UNROLL for (int r = 0; r < rows; r++) {
            vec value = splat(x[r * inputs + input]);
            UNROLL for (int v = 0; v < GROUP * VECTORS; v++) sums[r][v] = fmadd(value, w[v], sums[r][v]);
        }
    }

    float products[TILE][GROUP * PANEL];
    UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < GROUP * VECTORS; v++) {
        store(products[r] + v * LANES, sums[r][v]);
    }
    for (int r = 0; r < rows; r++) finish_row(job, row + r, first_panel * PANEL, products[r]);
}

#define TILE_OF(rows)                                                                                 \
    case rows:                                                                                        \
        if (job->type == FLOAT32) tile(job, panel, row, prefetch, prefetch_step, rows, FLOAT32);      \
        else if (job->type == FLOAT16) tile(job, panel, row, prefetch, prefetch_step, rows, FLOAT16); \
        else tile(job, panel, row, prefetch, prefetch_step, rows, BFLOAT16);                          \
        break;

INLINE void multiply_part(const Linear *job, long part, long parts) {
    const long groups = (panels_of(job->outputs) + GROUP - 1) / GROUP, step = PANEL * (job->type == FLOAT32 ? 4 : 2);
    const long blocks = (job->rows + BLOCK - 1) / BLOCK;
    for (long block = 0; block < blocks; block++) {
        const long first = job->rows * block / blocks, count = job->rows * (block + 1) / blocks - first;
        const long tiles = (count + TILE - 1) / TILE, prefetch_step = (GROUP * step + tiles - 1) / tiles;
        for (long group = groups * part / parts; group < groups * (part + 1) / parts; group++) {
            for (long t = 0; t < tiles; t++) {
                /* Each tile prefetches its share of the next group, so that memory is busy while we compute. */
                const char *prefetch = job->packed + job->inputs * ((group + 1) * GROUP * step + t * prefetch_step);
                const long panel = group * GROUP, row = first + count * t / tiles;
                switch (first + count * (t + 1) / tiles - row) {
                    TILE_OF(1) TILE_OF(2) TILE_OF(3) TILE_OF(4) TILE_OF(5) TILE_OF(6)
                }
            }
        }
    }
}
