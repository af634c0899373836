/* Paged attention with one token to a page: keys and values are read in place from their KV cache slots. */
#include <math.h>

#include "kernel.h"
#include "simd.h"

#define CHUNK 128 /* Keys are scored in chunks with an online softmax, so no buffer grows with the sequence. */
#define LINE 16   /* The number of floats in a CPU cache line. */
#define CHAINS (HEAD_STEP / LANES)

/* The weights evict the KV cache from the CPU's caches at every step, so without prefetching attention mostly waits. */
INLINE void prefetch(const float *cached, const int32_t *path, long count, long padded) {
    for (long at = 0; at < count; at++) {
        for (long d = 0; d < padded; d += LINE) __builtin_prefetch(cached + path[at] * padded + d, 0, 2);
    }
}

/* Writes scores, padded with -inf to whole vectors, and returns the largest. Prefetches `values` unless it is NULL. */
INLINE float score(const float *query, const float *keys, const int32_t *path, long count, long padded, float cap,
                   const float *bias, const float *values, float *scores) {
    for (long at = 0; at < count; at += LANES) {
        if (values) {
            const long left = count - at;
            prefetch(values, path + at, left < LANES ? left : LANES, padded);
            if (left >= 3 * LANES) prefetch(keys, path + at + 2 * LANES, LANES, padded);
        }
        const float *key[LANES];
        vec dots[LANES];
        UNROLL for (int j = 0; j < LANES; j++) {
            key[j] = keys + path[at + j < count ? at + j : at] * padded;
            dots[j] = splat(0);
        }
        for (long d = 0; d < padded; d += LANES) {
            UNROLL for (int j = 0; j < LANES; j++) dots[j] = fmadd(load(query + d), load(key[j] + d), dots[j]);
        }
        vec found = sum_each(dots);
        if (cap) found = cap - 2 * cap / (exponential(found * (2 / cap)) + 1);
        /* A masked score stays finite, so that a fully masked chunk gives no NaN. */
        if (bias) found += vec_max(splat(-1e38f), load_some(bias + at, count - at, 0));
        store(scores + at, found);
    }
    for (long at = count; at % LANES; at++) scores[at] = -INFINITY;
    vec peak = splat(-INFINITY);
    for (long at = 0; at < count; at += LANES) peak = vec_max(peak, load(scores + at));
    return reduce_max(peak);
}

INLINE void add_weighted_values(float *mixed, float rescale, const float *weights, const float *values,
                                const int32_t *path, long count, long padded) {
    for (long d = 0; d < padded; d += HEAD_STEP) {
        vec sums[CHAINS];
        UNROLL for (int c = 0; c < CHAINS; c++) sums[c] = load(mixed + d + c * LANES) * rescale;
        for (long at = 0; at < count; at++) {
            const float *value = values + path[at] * padded + d;
            UNROLL for (int c = 0; c < CHAINS; c++) sums[c] = fmadd(splat(weights[at]), load(value + c * LANES), sums[c]);
        }
        UNROLL for (int c = 0; c < CHAINS; c++) store(mixed + d + c * LANES, sums[c]);
    }
}

INLINE void attend_head(const Attention *job, long row, long head, int is_first) {
    const long width = job->width, padded = job->padded, first = job->spans[2 * row], end = job->spans[2 * row + 1];
    const float *bias = job->bias ? job->bias + row * job->row_stride + head * job->head_stride : 0;
    const long cached = head / (job->heads / job->kv_heads) * job->slots * padded;
    const float *source = job->qkv + (row * job->qkv_heads + head) * width, scale = job->scale;
    float query[MAX_HEAD], mixed[MAX_HEAD], scores[CHUNK], peak = -INFINITY, total = 0;
    for (long d = 0; d < padded; d += LANES) {
        store(query + d, d < width ? load_some(source + d, width - d, 0) * scale : splat(0));
        store(mixed + d, splat(0));
    }

    long start = first;
    if (job->window && end - start > job->window) start = end - job->window;
    for (; start < end; start += CHUNK) {
        const long count = end - start < CHUNK ? end - start : CHUNK;
        const float best = score(query, job->keys + cached, job->paths + start, count, padded, job->cap,
                                 bias ? bias + (start - first) : 0, is_first ? job->values + cached : 0, scores);
        const float rescale = best > peak ? exponential(splat(peak - best))[0] : 1;
        peak = best > peak ? best : peak;
        vec added = splat(0);
        for (long at = 0; at < count; at += LANES) {
            /* Below e^-50 a weight adds nothing, and its products would be slow subnormals. */
            vec weights = exponential(vec_max(splat(-50), load(scores + at) - peak));
            store(scores + at, weights);
            added += weights;
        }
        total = total * rescale + sum(added);
        add_weighted_values(mixed, rescale, scores, job->values + cached, job->paths + start, count, padded);
    }
    float *out = job->out + (row * job->heads + head) * width;
    for (long d = 0; d < width; d += LANES) store_some(out + d, load(mixed + d) / total, width - d);
}

/* Work is ordered by head, so that rows with a common prefix find its keys still in the CPU's cache. */
VECTORISED static void attend_part(const void *shared, long part, long parts) {
    const Attention *job = shared;
    const long pairs = job->heads * job->rows, first = pairs * part / parts, sharing = pairs / job->kv_heads;
    for (long pair = first; pair < pairs * (part + 1) / parts; pair++) {
        const int is_first = pair == first || pair % sharing == 0; /* This thread has not read these keys yet. */
        attend_head(job, pair % job->rows, pair / job->rows, is_first);
    }
}

static void write_kv(const Attention *job) {
    const long width = job->width, kv_heads = job->kv_heads;
    for (long row = 0; row < job->rows; row++) {
        const float *key = job->qkv + (row * job->qkv_heads + job->heads) * width;
        for (long head = 0; head < kv_heads; head++, key += width) {
            const long at = (head * job->slots + job->slot_mapping[row]) * job->padded;
            memcpy(job->keys + at, key, width * sizeof(float));
            memcpy(job->values + at, key + kv_heads * width, width * sizeof(float));
        }
    }
}

void attend(const Attention *job) {
    if (job->slot_mapping) write_kv(job); /* This comes first, as a prompt's tokens attend to each other. */
    const long pairs = job->heads * job->rows, parts = thread_count() * (job->rows > 16 ? 8 : job->rows > 1 ? 2 : 1);
    in_parallel(attend_part, job, parts < pairs ? parts : pairs);
}
