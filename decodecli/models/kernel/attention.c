/* Paged attention with one token to a page: keys and values are read in place from their KV cache slots. */
#include <math.h>

#include "kernel.h"
#include "simd.h"

#define CHUNK 128 /* Keys are scored in chunks with an online softmax, so no buffer grows with the sequence. */
#define LINE 16   /* The number of floats in a CPU cache line. */
#define CHAINS (HEAD_STEP / LANES)
/* This many queries are computed together over the slots that they share, such as those of few-shot examples. Each key
 * and value is then loaded once for all of them. Every sum keeps its order, so a query's result has the same bits. */
#define TILE 3
#define TILE_KEYS 4 /* TILE x TILE_KEYS sums fit in AVX2's 16 registers. */

/* One head of one row, and the state of its online softmax. */
typedef struct {
    _Alignas(64) float query[MAX_HEAD], mixed[MAX_HEAD], scores[CHUNK];
    const float *keys, *values; /* [slots, padded] */
    const int32_t *path;        /* The slots that are left, starting with the current chunk's. */
    const float *bias;          /* The bias of those slots, or NULL. */
    long left;
    float peak, total;
} Head;

/* The weights evict the KV cache from the CPU's caches at every step, so without prefetching attention mostly waits. */
INLINE void prefetch(const float *cached, const int32_t *path, long count, long padded) {
    for (long at = 0; at < count; at++) {
        for (long d = 0; d < padded; d += LINE) __builtin_prefetch(cached + path[at] * padded + d, 0, 2);
    }
}

INLINE long chunk_size(const Head *head) { return head->left < CHUNK ? head->left : CHUNK; }

/* Writes the dot products of `tile` heads with the keys from `start` to `end` of the chunk, which the heads share. */
INLINE void score(Head *heads, const int tile, long start, long end, long padded, int prefetches) {
    const float *keys = heads->keys;
    const int32_t *path = heads->path;
    const int together = tile == 1 ? LANES : TILE_KEYS;
    for (long at = start; at < end; at += LANES) {
        if (prefetches) {
            const long left = chunk_size(heads) - at;
            prefetch(heads->values, path + at, left < LANES ? left : LANES, padded);
            if (left >= 3 * LANES) prefetch(keys, path + at + 2 * LANES, LANES, padded);
        }
        vec dots[TILE][LANES];
        UNROLL for (int first = 0; first < LANES; first += together) {
            const float *key[LANES];
            vec sums[TILE][LANES];
            UNROLL for (int j = 0; j < together; j++) {
                key[j] = keys + path[at + first + j < end ? at + first + j : at] * padded;
                UNROLL for (int h = 0; h < tile; h++) sums[h][j] = splat(0);
            }
            for (long d = 0; d < padded; d += LANES) {
                UNROLL for (int j = 0; j < together; j++) {
                    const vec part = load(key[j] + d);
                    UNROLL for (int h = 0; h < tile; h++) {
                        sums[h][j] = fmadd(load(heads[h].query + d), part, sums[h][j]);
                    }
                }
            }
            UNROLL for (int h = 0; h < tile; h++) {
                UNROLL for (int j = 0; j < together; j++) dots[h][first + j] = sums[h][j];
            }
        }
        UNROLL for (int h = 0; h < tile; h++) store(heads[h].scores + at, sum_each(dots[h]));
    }
}

/* Turns a chunk's dot products into softmax weights, and rescales what the earlier chunks added up. */
INLINE void weigh(Head *head, long padded, float cap) {
    const long count = chunk_size(head);
    float *scores = head->scores;
    for (long at = 0; at < count && (cap || head->bias); at += LANES) {
        vec found = load(scores + at);
        if (cap) found = cap - 2 * cap / (exponential(found * (2 / cap)) + 1);
        /* A masked score stays finite, so that a fully masked chunk gives no NaN. */
        if (head->bias) found += vec_max(splat(-1e38f), load_some(head->bias + at, count - at, 0));
        store(scores + at, found);
    }
    for (long at = count; at % LANES; at++) scores[at] = -INFINITY;
    vec peaks = splat(-INFINITY);
    for (long at = 0; at < count; at += LANES) peaks = vec_max(peaks, load(scores + at));
    const float best = reduce_max(peaks), peak = best > head->peak ? best : head->peak;
    const float rescale = best > head->peak ? exponential(splat(head->peak - best))[0] : 1;
    vec added = splat(0);
    for (long at = 0; at < count; at += LANES) {
        /* Below e^-50 a weight adds nothing, and its products would be slow subnormals. */
        vec weights = exponential(vec_max(splat(-50), load(scores + at) - peak));
        store(scores + at, weights);
        added += weights;
    }
    head->peak = peak;
    head->total = head->total * rescale + sum(added);
    for (long d = 0; d < padded; d += LANES) store(head->mixed + d, load(head->mixed + d) * rescale);
}

INLINE void add_weighted_values(Head *heads, const int tile, long start, long end, long padded) {
    const float *values = heads->values;
    const int32_t *path = heads->path;
    for (long d = 0; d < padded && start < end; d += HEAD_STEP) {
        vec sums[TILE][CHAINS];
        UNROLL for (int h = 0; h < tile; h++) {
            UNROLL for (int c = 0; c < CHAINS; c++) sums[h][c] = load(heads[h].mixed + d + c * LANES);
        }
        for (long at = start; at < end; at++) {
            const float *value = values + path[at] * padded + d;
            UNROLL for (int c = 0; c < CHAINS; c++) {
                const vec part = load(value + c * LANES);
                UNROLL for (int h = 0; h < tile; h++) sums[h][c] = fmadd(splat(heads[h].scores[at]), part, sums[h][c]);
            }
        }
        UNROLL for (int h = 0; h < tile; h++) {
            UNROLL for (int c = 0; c < CHAINS; c++) store(heads[h].mixed + d + c * LANES, sums[h][c]);
        }
    }
}

/* The number of slots at the start of the chunk that a whole tile shares, rounded down to whole vectors. */
INLINE long shared_slots(const Head *heads) {
    long shared = chunk_size(heads);
    for (int h = 1; h < TILE; h++) {
        const long most = heads[h].left < shared ? heads[h].left : shared;
        for (shared = 0; shared + LANES <= most; shared += LANES) {
            if (memcmp(heads[h].path + shared, heads->path + shared, LANES * sizeof(int32_t))) break;
        }
    }
    return shared;
}

INLINE void start_head(Head *head, const Attention *job, long row, long number) {
    const long width = job->width, first = job->spans[2 * row], end = job->spans[2 * row + 1];
    const long start = job->window && end - first > job->window ? end - job->window : first;
    const long cached = number / (job->heads / job->kv_heads) * job->slots * job->padded;
    const float *source = job->qkv + (row * job->qkv_heads + number) * width;
    for (long d = 0; d < job->padded; d += LANES) {
        store(head->query + d, d < width ? load_some(source + d, width - d, 0) * job->scale : splat(0));
        store(head->mixed + d, splat(0));
    }
    head->keys = job->keys + cached;
    head->values = job->values + cached;
    head->path = job->paths + start;
    head->bias = job->bias ? job->bias + row * job->row_stride + number * job->head_stride + (start - first) : 0;
    head->left = end - start;
    head->peak = -INFINITY;
    head->total = 0;
}

/* Computes up to a tile of consecutive pairs of a head and a row. With `is_first`, this thread has not yet read their
 * KV head. */
INLINE void attend_heads(const Attention *job, long pair, int count, int is_first) {
    const long width = job->width, padded = job->padded;
    Head heads[TILE];
    long longest = 0;
    for (int h = 0; h < count; h++) {
        start_head(&heads[h], job, (pair + h) % job->rows, (pair + h) / job->rows);
        if (heads[h].left > longest) longest = heads[h].left;
    }
    for (; longest > 0; longest -= CHUNK) {
        const long shared = count == TILE ? shared_slots(heads) : 0;
        score(heads, TILE, 0, shared, padded, is_first);
        for (Head *head = heads; head < heads + count; head++) {
            score(head, 1, shared, chunk_size(head), padded, is_first && head == heads);
            if (head->left) weigh(head, padded, job->cap);
        }
        add_weighted_values(heads, TILE, 0, shared, padded);
        for (Head *head = heads; head < heads + count; head++) {
            const long done = chunk_size(head);
            add_weighted_values(head, 1, shared, done, padded);
            head->path += done;
            head->left -= done;
            if (head->bias) head->bias += done;
        }
    }
    for (int h = 0; h < count; h++) {
        float *out = job->out + ((pair + h) % job->rows * job->heads + (pair + h) / job->rows) * width;
        const Head *head = &heads[h];
        for (long d = 0; d < width; d += LANES) store_some(out + d, load(head->mixed + d) / head->total, width - d);
    }
}

/* Work is ordered by head, so that rows with a common prefix find its keys still in the CPU's cache. */
VECTORISED static void attend_part(const void *shared, long part, long parts) {
    const Attention *job = shared;
    const long pairs = job->heads * job->rows, sharing = pairs / job->kv_heads;
    const long first = pairs * part / parts, end = pairs * (part + 1) / parts;
    for (long pair = first, count; pair < end; pair += count) {
        count = sharing - pair % sharing; /* A tile stays within one KV head, and within this part. */
        if (count > end - pair) count = end - pair;
        if (count > TILE) count = TILE;
        attend_heads(job, pair, count, pair == first || pair % sharing == 0);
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
