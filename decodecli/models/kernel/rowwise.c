/* The small operations between the matrix products, which are too quick to be worth splitting between threads. */
#include <math.h>

#include "kernel.h"
#include "simd.h"

VECTORISED void norm(const float *x, const float *weight, const float *bias, float *out, long rows, long groups,
                     long normed, long width, float epsilon) {
    for (long at = 0; at < rows * groups; at++, x += width, out += width) {
        if (at % groups >= normed) {
            memcpy(out, x, width * sizeof(float));
            continue;
        }
        vec total = splat(0), squares = splat(0);
        for (long i = 0; bias && i < width; i += LANES) total += load_some(x + i, width - i, 0);
        const float mean = sum(total) / width;
        for (long i = 0; i < width; i += LANES) {
            vec centred = load_some(x + i, width - i, mean) - mean;
            squares = fmadd(centred, centred, squares);
        }
        const float scale = 1 / sqrtf(sum(squares) / width + epsilon);
        for (long i = 0, own = at % groups * width; i < width; i += LANES) {
            vec y = (load_some(x + i, width - i, 0) - mean) * scale * load_some(weight + own + i, width - i, 0);
            store_some(out + i, bias ? y + load_some(bias + own + i, width - i, 0) : y, width - i);
        }
    }
}

VECTORISED void rotate(float *x, const float *cos_sin, long rows, long heads, long rotated, long width, long half) {
    for (long row = 0; row < rows; row++, cos_sin += 2 * half) {
        for (long head = 0; head < rotated; head++) {
            float *first = x + (row * heads + head) * width, *second = first + half;
            for (long i = 0; i < half; i += LANES) {
                vec a = load_some(first + i, half - i, 0), b = load_some(second + i, half - i, 0);
                vec cosine = load_some(cos_sin + i, half - i, 0), sine = load_some(cos_sin + half + i, half - i, 0);
                store_some(first + i, a * cosine - b * sine, half - i);
                store_some(second + i, b * cosine + a * sine, half - i);
            }
        }
    }
}

VECTORISED void relu(const float *x, float *out, long count) {
    for (long i = 0; i < count; i += LANES) store_some(out + i, vec_max(splat(0), load_some(x + i, count - i, 0)), count - i);
}

/* x * sigmoid(gate). The floor keeps later products clear of subnormals, and is far below rounding. */
INLINE vec gated(vec x, vec gate) { return x / (1 + exponential(-vec_max(splat(-40), gate))); }

/* GELU's tanh approximation, using (1 + tanh(u)) / 2 = sigmoid(2u). */
INLINE vec tanh_gelu(vec v) { return gated(v, 1.5957691216f * (v + 0.044715f * v * v * v)); }

VECTORISED void gelu(const float *x, float *out, long count) {
    for (long i = 0; i < count; i += LANES) store_some(out + i, tanh_gelu(load_some(x + i, count - i, 0)), count - i);
}

/* max(x, 0) - |x| erfc(|x| / sqrt 2) / 2, with erfc to 1.5e-7 from Abramowitz and Stegun's formula 7.1.26. */
VECTORISED void exact_gelu(const float *x, float *out, long count) {
    static const float series[] = {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f};
    for (long i = 0; i < count; i += LANES) {
        const vec v = load_some(x + i, count - i, 0), size = vec_max(-v, v), z = size * 0.70710678f;
        const vec t = 1 / fmadd(z, splat(0.3275911f), splat(1));
        vec tail = splat(1.061405429f);
        UNROLL for (int term = 0; term < 4; term++) tail = fmadd(tail, t, splat(series[term]));
        tail *= t * exponential(vec_max(splat(-40), -z * z));
        store_some(out + i, vec_max(splat(0), v) - 0.5f * size * tail, count - i);
    }
}

VECTORISED void geglu(const float *x, float *out, long rows, long width) {
    for (long row = 0; row < rows; row++, x += 2 * width, out += width) {
        for (long i = 0; i < width; i += LANES) {
            vec gate = tanh_gelu(load_some(x + i, width - i, 0));
            store_some(out + i, gate * load_some(x + width + i, width - i, 0), width - i);
        }
    }
}

VECTORISED void swiglu(const float *x, float *out, long rows, long width) {
    for (long row = 0; row < rows; row++, x += 2 * width, out += width) {
        for (long i = 0; i < width; i += LANES) {
            vec gate = load_some(x + i, width - i, 0);
            store_some(out + i, gated(gate, gate) * load_some(x + width + i, width - i, 0), width - i);
        }
    }
}

VECTORISED void moments(const float *values, long count, double out[3]) {
    vec peaks = splat(-INFINITY);
    for (long i = 0; i < count; i += LANES) peaks = vec_max(load_some(values + i, count - i, -INFINITY), peaks);
    const float peak = reduce_max(peaks);
    double total = 0, weighted = 0;
    for (long start = 0; start < count; start += 512) { /* Short runs are summed in float, and their sums in double. */
        vec weights = splat(0), products = splat(0);
        for (long i = start; i < count && i < start + 512; i += LANES) {
            vec shifted = vec_max(splat(-80), load_some(values + i, count - i, -INFINITY) - peak);
            vec weight = exponential(shifted);
            weights += weight;
            products = fmadd(weight, shifted, products);
        }
        total += sum(weights), weighted += sum(products);
    }
    out[0] = isfinite(peak) && isnan(total) ? NAN : peak;
    out[1] = log(total);
    out[2] = log(total) - weighted / total;
}

/* Once `wanted` values are found, nearly every run of values is below all of them, and is skipped as a whole. */
VECTORISED long top_k(const float *values, long count, int32_t *out, long wanted) {
    const long run = 8 * LANES;
    float threshold = -INFINITY;
    long found = 0;
    for (long start = 0; start < count && wanted; start += run) {
        vec peaks = splat(threshold);
        UNROLL for (long i = start; i < start + run; i += LANES) {
            if (i < count) peaks = vec_max(load_some(values + i, count - i, threshold), peaks);
        }
        if (reduce_max(peaks) <= threshold) continue;
        for (long i = start; i < start + run && i < count; i++) {
            if (!(values[i] > threshold)) continue;
            long place = found < wanted ? found++ : wanted - 1;
            for (; place && values[out[place - 1]] < values[i]; place--) out[place] = out[place - 1];
            out[place] = i;
            if (found == wanted) threshold = values[out[wanted - 1]];
        }
    }
    return found;
}
