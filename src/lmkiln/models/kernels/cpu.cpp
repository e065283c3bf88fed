// Fused CPU kernels for the work between a model's matmuls. reference.py defines each in torch.
//
// Sums over tokens go through per-task partial rows, so results don't depend on the number of threads.

#include "shared.h"

// How many tokens a row has, and how far apart they lie.
struct Tokens {
    i64 length, stride;
    i64 padded() const { return blocks(length) * BLOCK; }
};

// One row's attention for one key head and the query heads that share it.
struct Attention {
    const stored *queries, *keys;  // A token's heads are side by side, and its values follow its keys.
    const float *query_gain, *key_gain, *cos, *sin;  // Without them, nothing is normalised or rotated.
    const i64 *starts, *ends;  // For each query, the columns that it sees. With no ends, attention is causal.
    Tokens asking, asked;
    i64 heads, key_heads, size;
    float eps;

    void norm_and_rotate(float* out, const stored* in, Tokens tokens, const float* gain, float scale) const {
        const i64 half = size / 2;
        for (i64 t = 0; t < tokens.length; t++, in += tokens.stride, out += size) {
            const float r = gain ? inverse_rms(in, size, eps) * scale : scale;
            if (gain) { SIMD for (i64 i = 0; i < size; i++) out[i] = load(in + i) * r * gain[i]; }
            else { SIMD for (i64 i = 0; i < size; i++) out[i] = load(in + i) * r; }
            if (!cos) continue;
            const float *c = cos + t * half, *s = sin + t * half;
            SIMD for (i64 i = 0; i < half; i++) {
                float a = out[i], b = out[half + i];
                out[i] = a * c[i] - b * s[i], out[half + i] = b * c[i] + a * s[i];
            }
        }
    }

    void norm_and_rotate_backward(stored* d_in, float* d_gain, float* d, const stored* in, Tokens tokens,
                                  const float* gain, float scale) const {
        const i64 half = size / 2;
        for (i64 t = 0; t < tokens.length; t++, in += tokens.stride, d_in += tokens.stride, d += size) {
            if (cos) {
                const float *c = cos + t * half, *s = sin + t * half;
                SIMD for (i64 i = 0; i < half; i++) {
                    float a = d[i] * scale, b = d[half + i] * scale;
                    d[i] = a * c[i] + b * s[i], d[half + i] = b * c[i] - a * s[i];
                }
            } else { SIMD for (i64 i = 0; i < size; i++) d[i] *= scale; }
            if (!gain) {
                SIMD for (i64 i = 0; i < size; i++) store(d_in + i, d[i]);
                continue;
            }
            const float r = inverse_rms(in, size, eps);
            float along = 0;
            SIMD_REDUCE(+ : along) for (i64 i = 0; i < size; i++) {
                float product = d[i] * load(in + i) * r;
                d_gain[i] += product, along += product * gain[i];
            }
            along *= r / size;
            SIMD for (i64 i = 0; i < size; i++) store(d_in + i, r * (d[i] * gain[i] - load(in + i) * along));
        }
    }

    void gather(float* out, const stored* in, Tokens tokens) const {
        for (i64 t = 0; t < tokens.length; t++)
            SIMD for (i64 i = 0; i < size; i++) out[t * size + i] = load(in + t * tokens.stride + i);
    }

    void scatter(stored* out, Tokens tokens, const float* in) const {
        for (i64 t = 0; t < tokens.length; t++)
            SIMD for (i64 i = 0; i < size; i++) store(out + t * tokens.stride + i, in[t * size + i]);
    }

    // Transposes each block of BLOCK tokens where it stands, which keeps a block's keys together in cache.
    void transpose(float* out, const float* in) const {
        for (i64 first = 0; first < asked.padded(); first += BLOCK, out += BLOCK * size, in += BLOCK * size)
            for (i64 i = 0; i < size; i++)
                for (i64 t = 0; t < BLOCK; t++) out[i * BLOCK + t] = in[t * size + i];
    }

    // Products of a block of tokens with the `seen` transposed tokens from column `from` on.
    void products(float* out, const float* block, i64 count, const float* transposed, i64 from, i64 seen) const {
        for (i64 j = 0; j < seen; j += BLOCK)
            multiply(out + j, seen, block, size, 1, transposed + (from + j) * size, BLOCK, count, BLOCK, size, false);
    }

    // Softmax within documents, for the block of queries at column `first`.
    void softmax(float* scores, i64 row, i64 first, i64 height, i64 from, i64 seen) const {
        const i64 length = asking.length;
        for (i64 t = first; t < first + height; t++, scores += seen) {
            const int low = (t < length ? starts[row * length + t] : t) - from, count = seen;
            const int high = (ends && t < length ? ends[row * length + t] - 1 : t) - from;
            SIMD for (int j = 0; j < count; j++) scores[j] = (j < low) | (j > high) ? -3e38f : scores[j];
            float largest, share = 1 / exponentiate(scores, seen, largest);
            SIMD for (int j = 0; j < count; j++) scores[j] = (j < low) | (j > high) ? 0 : scores[j] * share;
        }
    }

    // With d_out, recomputes the weights and finds the gradients; without, finds the output.
    void run(i64 row, i64 key_head, stored* out, const stored* d_out, stored* d_queries, stored* d_keys,
             float* d_gains) const {
        const i64 length = asking.length, area = asking.padded() * size, key_area = asked.padded() * size;
        const i64 key_at = row * asked.length * asked.stride + key_head * size, value_at = key_at + key_heads * size;
        const i64 group = heads / key_heads, strip = BLOCK * asked.padded();
        const Tokens outputs{length, heads * size};
        const float scale = 1 / __builtin_sqrtf(size);
        Scratch scratch((d_out ? 3 : 2) * area + (d_out ? 6 : 3) * key_area + 2 * strip);
        float *q = scratch.take(area), *result = scratch.take(area), *k = scratch.take(key_area);
        float *k_t = scratch.take(key_area), *v = scratch.take(key_area), *weights = scratch.take(strip);
        float *d_weights = scratch.take(strip), *v_t = 0, *d_o = 0, *d_k = 0, *d_v = 0;
        norm_and_rotate(k, keys + key_at, asked, key_gain, 1), transpose(k_t, k), gather(v, keys + value_at, asked);
        if (d_out) {
            d_o = scratch.take(area), d_k = scratch.take(key_area), d_v = scratch.take(key_area);
            transpose(v_t = scratch.take(key_area), v);
        }
        for (i64 head = key_head * group; head < (key_head + 1) * group; head++) {
            const i64 query_at = row * length * asking.stride + head * size;
            const i64 out_at = (row * length * heads + head) * size;
            norm_and_rotate(q, queries + query_at, asking, query_gain, scale);
            if (d_out) gather(d_o, d_out + out_at, outputs);
            for (i64 first = 0; first < length; first += BLOCK) {
                const i64 until = ends ? ends[row * length + smaller(first + BLOCK, length) - 1] : first + 1;
                const i64 from = starts[row * length + first] / BLOCK * BLOCK, seen = blocks(until) * BLOCK - from;
                const i64 height = smaller(BLOCK, (length - first + TILE_ROWS - 1) / TILE_ROWS * TILE_ROWS);
                const i64 here = first * size, there = from * size;
                products(weights, q + here, height, k_t, from, seen);
                softmax(weights, row, first, height, from, seen);
                if (!d_out) {
                    multiply(result + here, size, weights, seen, 1, v + there, size, height, size, seen, false);
                    continue;
                }
                products(d_weights, d_o + here, height, v_t, from, seen);
                for (i64 t = 0; t < height; t++) {
                    float *w = weights + t * seen, *d = d_weights + t * seen, mean = 0;
                    SIMD_REDUCE(+ : mean) for (i64 j = 0; j < seen; j++) mean += w[j] * d[j];
                    SIMD for (i64 j = 0; j < seen; j++) d[j] = w[j] * (d[j] - mean);
                }
                multiply(d_v + there, size, weights, 1, seen, d_o + here, size, seen, size, height, true);
                multiply(d_k + there, size, d_weights, 1, seen, q + here, size, seen, size, height, true);
                multiply(result + here, size, d_weights, seen, 1, k + there, size, height, size, seen, false);
            }
            if (!d_out) scatter(out + out_at, outputs, result);
            else norm_and_rotate_backward(d_queries + query_at, d_gains, result, queries + query_at, asking,
                                          query_gain, scale);
        }
        if (!d_out) return;
        norm_and_rotate_backward(d_keys + key_at, d_gains + size, d_k, keys + key_at, asked, key_gain, 1);
        scatter(d_keys + value_at, asked, d_v);
    }
};

template <class Task> static int each_token(i64 tokens, Task task) {
    return each(blocks(tokens), [=](i64 block) {
        for (i64 t = block * BLOCK; t < smaller(tokens, (block + 1) * BLOCK); t++) task(t);
    });
}

extern "C" {

int attention(stored* out, const stored* d_out, stored* d_queries, stored* d_keys, float* d_gains,
              const stored* queries, const stored* keys, const float* query_gain, const float* key_gain,
              const float* cos, const float* sin, const i64* starts, const i64* ends, i64 rows, i64 length, i64 stride,
              i64 key_length, i64 key_stride, i64 heads, i64 key_heads, i64 size, double eps) {
    const Attention layer{queries, keys, query_gain, key_gain, cos, sin, starts, ends, {length, stride},
                          {key_length, key_stride}, heads, key_heads, size, float(eps)};
    return each(rows * key_heads, [&](i64 task) {
        float* d_gain = d_out ? d_gains + task * 2 * size : 0;
        layer.run(task / key_heads, task % key_heads, out, d_out, d_queries, d_keys, d_gain);
    });
}

int add_norm(float* sum, stored* normed, const float* stream, const stored* update, const float* gain, i64 tokens,
             i64 width, double eps, i64 centred) {
    return each_token(tokens, [=](i64 t) {
        const i64 at = t * width;
        if (update) { SIMD for (i64 i = at; i < at + width; i++) sum[i] = stream[i] + load(update + i); }
        else { SIMD for (i64 i = at; i < at + width; i++) sum[i] = stream[i]; }
        const float mean = centred ? mean_of(sum + at, width) : 0, r = inverse_rms(sum + at, width, eps, mean);
        SIMD for (i64 i = 0; i < width; i++) store(normed + at + i, (sum[at + i] - mean) * r * gain[i]);
    });
}

int add_norm_backward(float* d_stream, stored* d_update, float* d_gains, const float* d_sum, const stored* d_normed,
                      const float* sum, const float* gain, i64 tokens, i64 width, double eps, i64 centred) {
    return each_token(tokens, [=](i64 t) {
        const i64 at = t * width;
        const float mean = centred ? mean_of(sum + at, width) : 0, r = inverse_rms(sum + at, width, eps, mean);
        float along = 0, shift = 0, *d_gain = d_gains + t / BLOCK * width;
        SIMD_REDUCE(+ : along, shift) for (i64 i = 0; i < width; i++) {
            float d = load(d_normed + at + i), product = d * (sum[at + i] - mean) * r;
            d_gain[i] += product, along += product * gain[i], shift += d * gain[i];
        }
        along *= r / width, shift = centred ? shift / width : 0;
        SIMD for (i64 i = 0; i < width; i++) {
            float d = d_sum[at + i] + r * (load(d_normed + at + i) * gain[i] - shift - (sum[at + i] - mean) * along);
            d_stream[at + i] = d, store(d_update + at + i, d);
        }
    });
}

int swiglu(stored* out, const stored* gate_and_up, i64 tokens, i64 width) {
    return each_token(tokens, [=](i64 t) {
        const stored* in = gate_and_up + 2 * t * width;
        SIMD for (i64 i = 0; i < width; i++)
            store(out + t * width + i, load(in + i) * load(in + width + i) / (1 + exponential(-load(in + i))));
    });
}

int swiglu_backward(stored* d_gate_and_up, const stored* d_out, const stored* gate_and_up, i64 tokens, i64 width) {
    return each_token(tokens, [=](i64 t) {
        const stored* in = gate_and_up + 2 * t * width;
        stored* d_in = d_gate_and_up + 2 * t * width;
        SIMD for (i64 i = 0; i < width; i++) {
            float gate = load(in + i), sigmoid = 1 / (1 + exponential(-gate)), d = load(d_out + t * width + i) * sigmoid;
            store(d_in + i, d * load(in + width + i) * (1 + gate * (1 - sigmoid)));
            store(d_in + width + i, d * gate);
        }
    });
}

// Replaces the logits by their gradient. A negative target counts for nothing.
int cross_entropy(float* losses, stored* logits, const i64* targets, i64 tokens, i64 vocabulary, double smoothing) {
    const float spread = smoothing, kept = 1 - spread;
    return each(blocks(tokens), [=](i64 block) {
        Scratch scratch(vocabulary);
        float* x = scratch.take(vocabulary);
        for (i64 t = block * BLOCK; t < smaller(tokens, (block + 1) * BLOCK); t++) {
            stored* row = logits + t * vocabulary;
            const i64 target = targets[t] < 0 ? 0 : targets[t];
            SIMD for (i64 i = 0; i < vocabulary; i++) x[i] = load(row + i);
            const float wanted = kept * x[target] + (spread ? spread * mean_of(x, vocabulary) : 0);
            float largest, total = exponentiate(x, vocabulary, largest);
            losses[t] = targets[t] < 0 ? 0 : __builtin_logf(total) + largest - wanted;
            x[target] -= kept * total;
            const float share = targets[t] < 0 ? 0 : 1 / total, floor = targets[t] < 0 ? 0 : spread / vocabulary;
            SIMD for (i64 i = 0; i < vocabulary; i++) store(row + i, x[i] * share - floor);
        }
    });
}
}
