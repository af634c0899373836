/* The small operations between the products. They are too quick to be worth sharing between threads. */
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
            squares = fused(centred, centred, squares);
        }
        const float scale = 1 / sqrtf(sum(squares) / width + epsilon);
        for (long i = 0, own = at % groups * width; i < width; i += LANES) {
            vec y = (load_some(x + i, width - i, 0) - mean) * scale * load_some(weight + own + i, width - i, 0);
            store_some(out + i, bias ? y + load_some(bias + own + i, width - i, 0) : y, width - i);
        }
    }
}

VECTORISED void rotate(float *x, const float *turns, long rows, long heads, long rotated, long width) {
    const long half = width / 2;
    for (long row = 0; row < rows; row++, turns += width) {
        for (long head = 0; head < rotated; head++) {
            float *first = x + (row * heads + head) * width, *second = first + half;
            for (long i = 0; i < half; i += LANES) {
                vec a = load_some(first + i, half - i, 0), b = load_some(second + i, half - i, 0);
                vec cosine = load_some(turns + i, half - i, 0), sine = load_some(turns + half + i, half - i, 0);
                store_some(first + i, a * cosine - b * sine, half - i);
                store_some(second + i, b * cosine + a * sine, half - i);
            }
        }
    }
}

/* x * sigmoid(gate). The floor keeps later products clear of subnormals, and is far below rounding. */
INLINE vec gated(vec x, vec gate) { return x / (1 + exponential(-larger(splat(-40), gate))); }

/* GPT-2's tanh form, since (1 + tanh(u)) / 2 = sigmoid(2u). */
VECTORISED void gelu(const float *x, float *out, long count) {
    for (long i = 0; i < count; i += LANES) {
        vec v = load_some(x + i, count - i, 0);
        store_some(out + i, gated(v, 1.5957691216f * (v + 0.044715f * v * v * v)), count - i);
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
    for (long i = 0; i < count; i += LANES) peaks = larger(load_some(values + i, count - i, -INFINITY), peaks);
    const float peak = largest(peaks);
    double total = 0, weighted = 0;
    for (long start = 0; start < count; start += 512) { /* short runs in float, joined in double */
        vec weights = splat(0), products = splat(0);
        for (long i = start; i < count && i < start + 512; i += LANES) {
            vec shifted = larger(splat(-80), load_some(values + i, count - i, -INFINITY) - peak);
            vec weight = exponential(shifted);
            weights += weight;
            products = fused(weight, shifted, products);
        }
        total += sum(weights), weighted += sum(products);
    }
    out[0] = isfinite(peak) && isnan(total) ? NAN : peak;
    out[1] = log(total);
    out[2] = log(total) - weighted / total;
}
