// Attention within texts that lie end to end with no padding, with dropout. unpadded.py defines it in torch.

#include "shared.h"

constexpr i64 COLUMNS = 2 * LANES;  // What `multiply` works on at once.
constexpr i64 HEADS_IN_TASK = 4;

INLINE i64 round_up(i64 count, i64 multiple) { return (count + multiple - 1) / multiple * multiple; }

// MurmurHash3's last step. Dropout hashes each weight's place, so the backward pass needs no stored mask.
INLINE unsigned scrambled(unsigned x) {
    x = (x ^ x >> 16) * 0x85ebca6bu;
    x = (x ^ x >> 13) * 0xc2b2ae35u;
    return x ^ x >> 16;
}

// One head of one text. Its matrices are copied to scratch memory, where zeros pad them to whole tiles.
struct Head {
    i64 queries, keys, size;
    float dropout;
    unsigned seed;
    const i64 height = round_up(queries, TILE_ROWS), seen = round_up(keys, COLUMNS), wide = round_up(size, COLUMNS);

    void gather(float* out, const stored* in, i64 tokens, i64 stride, float scale = 1) const {
        for (i64 t = 0; t < tokens; t++)
            SIMD for (i64 i = 0; i < size; i++) out[t * wide + i] = load(in + t * stride + i) * scale;
    }

    void scatter(stored* out, i64 tokens, i64 stride, const float* in, float scale = 1) const {
        for (i64 t = 0; t < tokens; t++)
            SIMD for (i64 i = 0; i < size; i++) store(out + t * stride + i, in[t * wide + i] * scale);
    }

    // Transposes each group of COLUMNS keys where it stands, which keeps a group together in cache.
    void transpose(float* out, const float* in) const {
        for (i64 t = 0; t < keys; t++) {
            float* column = out + t / COLUMNS * COLUMNS * wide + t % COLUMNS;
            for (i64 i = 0; i < size; i++) column[i * COLUMNS] = in[t * wide + i];
        }
    }

    void products(float* out, const float* block, i64 count, const float* transposed) const {
        for (i64 j = 0; j < seen; j += COLUMNS)
            multiply(out + j, seen, block, wide, 1, transposed + j * wide, COLUMNS, count, COLUMNS, size, false);
    }

    void softmax(float* scores) const {
        const int real = keys, count = seen;
        SIMD for (int j = 0; j < count; j++) scores[j] = j < real ? scores[j] : -3e38f;
        float largest, share = 1 / exponentiate(scores, seen, largest);
        SIMD for (int j = 0; j < count; j++) scores[j] = j < real ? scores[j] * share : 0;
    }

    void drop(float* weights, i64 query) const {
        if (!dropout) return;
        const unsigned start = scrambled(seed + query), count = seen;
        const int least = dropout * (1 << 24);
        const float scale = 1 / (1 - dropout);
        SIMD for (unsigned j = 0; j < count; j++) weights[j] *= int(scrambled(start + j) >> 8) < least ? 0 : scale;
    }

    // With d_out, recomputes the weights and finds the gradients; without, finds the output.
    // A token's values follow its keys, `width` further on.
    void run(stored* out, const stored* d_out, stored* d_query, stored* d_key, const stored* query, const stored* key,
             i64 query_stride, i64 key_stride, i64 width) const {
        const i64 area = height * wide, key_area = seen * wide, strip = smaller(BLOCK, height) * seen;
        const float scale = 1 / __builtin_sqrtf(size);
        Scratch scratch(d_out ? 3 * area + 6 * key_area + 2 * strip : 2 * area + 3 * key_area + strip);
        float *q = scratch.take(area), *result = scratch.take(area), *k = scratch.take(key_area);
        float *k_t = scratch.take(key_area), *v = scratch.take(key_area), *weights = scratch.take(strip);
        float *d_weights = 0, *v_t = 0, *d_o = 0, *d_k = 0, *d_v = 0;
        gather(q, query, queries, query_stride, scale);
        gather(k, key, keys, key_stride), transpose(k_t, k), gather(v, key + width, keys, key_stride);
        if (d_out) {
            d_weights = scratch.take(strip), d_k = scratch.take(key_area), d_v = scratch.take(key_area);
            gather(d_o = scratch.take(area), d_out, queries, width);
            transpose(v_t = scratch.take(key_area), v);
        }
        for (i64 first = 0; first < queries; first += BLOCK) {
            const i64 rows = smaller(BLOCK, height - first), real = smaller(BLOCK, queries - first);
            const i64 here = first * wide;
            products(weights, q + here, rows, k_t);
            if (d_out) products(d_weights, d_o + here, rows, v_t);
            for (i64 t = 0; t < real; t++) {
                float* w = weights + t * seen;
                softmax(w);
                if (d_out) {
                    float *d = d_weights + t * seen, mean = 0;
                    drop(d, first + t);
                    SIMD_REDUCE(+ : mean) for (i64 j = 0; j < seen; j++) mean += w[j] * d[j];
                    SIMD for (i64 j = 0; j < seen; j++) d[j] = w[j] * (d[j] - mean);
                }
                drop(w, first + t);
            }
            if (!d_out) {
                multiply(result + here, wide, weights, seen, 1, v, wide, rows, wide, keys, false);
                continue;
            }
            const i64 key_rows = round_up(keys, TILE_ROWS);
            multiply(d_v, wide, weights, 1, seen, d_o + here, wide, key_rows, wide, real, true);
            multiply(d_k, wide, d_weights, 1, seen, q + here, wide, key_rows, wide, real, true);
            multiply(result + here, wide, d_weights, seen, 1, k, wide, rows, wide, keys, false);
        }
        if (!d_out) return scatter(out, queries, width, result);
        scatter(d_query, queries, query_stride, result, scale);
        scatter(d_key, keys, key_stride, d_k), scatter(d_key + width, keys, key_stride, d_v);
    }
};

// Each list of bounds says where each text's queries or keys start, and then where the last text's end.
extern "C" int attention(stored* out, const stored* d_out, stored* d_queries, stored* d_keys, const stored* queries,
                         const stored* keys, const i64* query_bounds, const i64* key_bounds, i64 texts,
                         i64 query_stride, i64 key_stride, i64 heads, i64 size, double dropout, i64 seed) {
    // A thread takes a few heads at once: they share cache lines, and one head of a short text is too little work.
    const i64 groups = (heads + HEADS_IN_TASK - 1) / HEADS_IN_TASK, width = heads * size;
    return each(texts * groups, [=](i64 task) {
        const i64 text = task / groups, first = task % groups * HEADS_IN_TASK;
        const i64 query = query_bounds[text], key = key_bounds[text];
        for (i64 number = first; number < smaller(heads, first + HEADS_IN_TASK); number++) {
            const Head head{query_bounds[text + 1] - query, key_bounds[text + 1] - key, size, float(dropout),
                            scrambled(seed + text * heads + number)};
            const i64 query_at = query * query_stride + number * size, key_at = key * key_stride + number * size;
            const i64 out_at = query * width + number * size;
            if (d_out) head.run(0, d_out + out_at, d_queries + query_at, d_keys + key_at, queries + query_at,
                                keys + key_at, query_stride, key_stride, width);
            else head.run(out + out_at, 0, 0, 0, queries + query_at, keys + key_at, query_stride, key_stride, width);
        }
    });
}
