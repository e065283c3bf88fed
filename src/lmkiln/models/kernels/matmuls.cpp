// Matmuls of fp32 tensors, worked out in 16-bit integers, of which x86 multiplies twice as many at once.
//
// Each run of up to CHUNK values along the summed dimension is scaled to a length of 32,000 and rounded. By
// Cauchy-Schwarz no sum can then overflow 32 bits, and the error is about a tenth of bf16's. Integer sums are exact,
// so results don't depend on the number of threads. The file includes no headers, so that it compiles in a second.

#ifndef __AVX2__
#error "int16 products need AVX2"
#endif

using i64 = long long;
typedef float floats __attribute__((vector_size(32), aligned(4), may_alias));
typedef int pairs __attribute__((vector_size(32), aligned(4), may_alias));

#define UNROLL _Pragma("GCC unroll 16")
#define INLINE static inline __attribute__((always_inline))

// A panel is PANEL vectors by a chunk. A 32-bit pair holds a vector's values k and k + 8 of each sixteen.
constexpr i64 CHUNK = 256, PANEL = 16, PAIRS = CHUNK / 2;
constexpr i64 PACKED_AT_ONCE = 128, STRIP_ROWS = 64, BLOCK_COLUMNS = 256, TASKS_FOR_A_THREAD = 8;

INLINE i64 smaller(i64 a, i64 b) { return a < b ? a : b; }
INLINE i64 parts(i64 count, i64 size) { return (count + size - 1) / size; }

// The floor keeps squares that underflow from making a length too small. NaN and infinity pass on to the result.
INLINE float unit_of(float squares) { return __builtin_sqrtf(squares + 1e-30f) * (1 / 32000.f); }

INLINE pairs rounded(floats low, floats high, floats scale) {
    const float rounder = 12582912.f;  // Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
    return ((pairs)(low * scale + rounder) & 0xffff) | (pairs)(high * scale + rounder) << 16;
}

struct Panel {
    float units[PANEL];
    int values[PANEL * PAIRS];
};

// Asks for memory a few cache lines at a time. It lies in short runs, which the processor would not foresee.
struct Lookahead {
    const float* run;
    i64 stride, lines_in_run, lines, line = 0;

    void fetch(i64 count) {
        for (; count && lines; count--, lines--) {
            __builtin_prefetch(run + 16 * line, 0, 2);
            if (++line == lines_in_run) line = 0, run += stride;
        }
    }
};

// The rows of a product's left side, or the columns of its right. One of the two strides is 1.
struct Side {
    const float* data;
    i64 count, depth, matrix_stride, vector_stride, depth_stride;
    bool by_vector;  // Whether a panel holds one vector after another, and not one pair of each after another.
    Panel* panels = nullptr;

    i64 chunks() const { return parts(depth, CHUNK); }
    Panel* chunk_of(i64 matrix, i64 chunk) const { return panels + (matrix * chunks() + chunk) * parts(count, PANEL); }

    const float* corner_of(i64 matrix, i64 chunk, i64 first) const {
        return data + matrix * matrix_stride + chunk * CHUNK * depth_stride + first * vector_stride;
    }

    Lookahead lookahead(i64 matrix, i64 chunk, i64 first, i64 vectors) const {
        if (chunk == chunks()) return {};
        const i64 length = smaller(CHUNK, depth - chunk * CHUNK), run = parts(depth_stride == 1 ? length : vectors, 16);
        const i64 runs = depth_stride == 1 ? vectors : length;
        return {corner_of(matrix, chunk, first), depth_stride == 1 ? vector_stride : depth_stride, run, run * runs};
    }

    void pack(Panel* to, i64 matrix, i64 chunk, i64 first, i64 vectors) const {
        const i64 length = smaller(CHUNK, depth - chunk * CHUNK), padded = parts(length, 16) * 16;
        const float* from = corner_of(matrix, chunk, first);
        const i64 whole = length == padded ? vectors / PANEL : 0;
        if (depth_stride == 1) pack_along(to, from, whole, vector_stride, padded);
        else pack_across(to, from, whole, depth_stride, padded);
        for (i64 panel = whole; panel * PANEL < vectors; panel++) {  // Ragged ones go through a copy with zeros.
            const float* corner = from + panel * PANEL * vector_stride;
            const i64 present = smaller(PANEL, vectors - panel * PANEL);
            float copy[PANEL * CHUNK];
            __builtin_memset(copy, 0, sizeof(float) * PANEL * padded);
            if (depth_stride == 1) {
                copy_lines(copy, padded, corner, vector_stride, present, length);
                pack_along(to + panel, copy, 1, padded, padded);
            } else {
                copy_lines(copy, PANEL, corner, depth_stride, length, present);
                pack_across(to + panel, copy, 1, PANEL, padded);
            }
        }
    }

    static void copy_lines(float* to, i64 to_stride, const float* from, i64 stride, i64 lines, i64 length) {
        for (i64 line = 0; line < lines; line++, to += to_stride, from += stride) {
            i64 i = 0;
            for (; i + 16 <= length; i += 16) __builtin_memcpy(to + i, from + i, 16 * sizeof(float));
            for (; i < length; i++) to[i] = from[i];
        }
    }

    void pack_along(Panel* to, const float* from, i64 panels, i64 stride, i64 length) const {
        for (Panel* panel = to; panel < to + panels; panel++, from += PANEL * stride) {
            float squares[PANEL], scales[PANEL];
            for (i64 v = 0; v < PANEL; v++) {
                const floats* x = (const floats*)(from + v * stride);
                floats low = {}, high = {};
                for (i64 i = 0; i < length / 8; i += 2) low += x[i] * x[i], high += x[i + 1] * x[i + 1];
                low += high;
                squares[v] = ((low[0] + low[4]) + (low[1] + low[5])) + ((low[2] + low[6]) + (low[3] + low[7]));
            }
            for (i64 v = 0; v < PANEL; v++) scales[v] = 1 / (panel->units[v] = unit_of(squares[v]));
            for (i64 v = 0; v < PANEL; v++) {
                const floats *x = (const floats*)(from + v * stride), scale = floats{} + scales[v];
                for (i64 i = 0; i < length / 16; i++) {
                    const pairs packed = rounded(x[2 * i], x[2 * i + 1], scale);
                    if (by_vector) ((pairs*)(panel->values + v * PAIRS))[i] = packed;
                    else { UNROLL for (int j = 0; j < 8; j++) panel->values[(8 * i + j) * PANEL + v] = packed[j]; }
                }
            }
        }
    }

    static void pack_across(Panel* to, const float* from, i64 panels, i64 stride, i64 length) {
        floats scales[PACKED_AT_ONCE / 8] = {};
        for (i64 k = 0; k < length; k += 4)
            for (i64 i = 0; i < 2 * panels; i++) {
                floats squares = scales[i];
                UNROLL for (int j = 0; j < 4; j++) {
                    const floats x = ((const floats*)(from + (k + j) * stride))[i];
                    squares += x * x;
                }
                scales[i] = squares;
            }
        for (i64 v = 0; v < panels * PANEL; v++)
            scales[v / 8][v % 8] = 1 / (to[v / PANEL].units[v % PANEL] = unit_of(scales[v / 8][v % 8]));
        for (i64 pair = 0; pair < length / 2; pair++) {
            const float* row = from + (pair / 8 * 16 + pair % 8) * stride;
            const floats *low = (const floats*)row, *high = (const floats*)(row + 8 * stride);
            for (i64 i = 0; i < 2 * panels; i++)
                ((pairs*)to[i / 2].values)[2 * pair + i % 2] = rounded(low[i], high[i], scales[i]);
        }
    }
};

// Given the intrinsics, compilers reorder the sums and reload the operands, at two thirds of the speed.
#ifdef __AVX512VNNI__
constexpr i64 LANES = 16, TILE_ROWS = 16;
typedef int lanes __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

INLINE void add_products(lanes& sums, const int& a, lanes b) {
    asm("vpdpwssd %1%{1to16%}, %2, %0" : "+v"(sums) : "m"(a), "v"(b));
}
#else
constexpr i64 LANES = 8, TILE_ROWS = 4;
typedef pairs lanes;

INLINE void add_products(lanes& sums, int a, lanes b) {
    lanes products;
    asm("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+x"(sums), "=&x"(products) : "x"(lanes{} + a), "x"(b));
}
#endif
constexpr i64 ACROSS = PANEL / LANES;
typedef float results __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

struct Addend {
    const float* data;
    i64 stride;
    float weight;
};

template <i64 VECTOR_STEP, i64 PAIR_STEP>
INLINE void tile(float* out, i64 stride, Addend addend, float weight, const Panel& left, i64 row, const Panel& right,
                 i64 length) {
    lanes sums[TILE_ROWS][ACROSS] = {};
    UNROLL for (int i = 0; i < TILE_ROWS; i++) __builtin_prefetch(out + i * stride, 1);
    const int* a = left.values + row * VECTOR_STEP;
    const lanes* b = (const lanes*)right.values;
    for (i64 done = 0; done < length; done += 16, a += 8 * PAIR_STEP, b += 8 * ACROSS)
        UNROLL for (int k = 0; k < 8; k++)
            UNROLL for (int i = 0; i < TILE_ROWS; i++)
                UNROLL for (int j = 0; j < ACROSS; j++)
                    add_products(sums[i][j], a[i * VECTOR_STEP + k * PAIR_STEP], b[k * ACROSS + j]);
    UNROLL for (int i = 0; i < TILE_ROWS; i++)
        UNROLL for (int j = 0; j < ACROSS; j++) {
            results result = __builtin_convertvector(sums[i][j], results) * (weight * left.units[row + i]);
            result *= ((const results*)right.units)[j];
            if (addend.data) result += addend.weight * ((const results*)(addend.data + i * addend.stride))[j];
            ((results*)(out + i * stride))[j] = result;
        }
}

// The left side is packed a strip at a time, just before its use, so that it never leaves the cache.
template <i64 VECTOR_STEP, i64 PAIR_STEP>
static void strip(float* out, Addend addend, float weight, const Side& left, const Side& right, i64 matrix, i64 top,
                  i64 start, i64 end) {
    const i64 rows = smaller(left.count, top + STRIP_ROWS), columns = right.count;
    alignas(64) Panel lefts[STRIP_ROWS / PANEL];
    for (i64 chunk = 0; chunk < left.chunks(); chunk++, addend = {out, columns, 1}) {
        left.pack(lefts, matrix, chunk, top, rows - top);
        const Panel* rights = right.chunk_of(matrix, chunk);
        const i64 length = smaller(CHUNK, left.depth - chunk * CHUNK);
        Lookahead next = left.lookahead(matrix, chunk + 1, top, rows - top);
        const i64 lines_in_tile = parts(next.lines, parts(rows - top, TILE_ROWS) * parts(end - start, PANEL));
        for (i64 block = start; block < end; block += BLOCK_COLUMNS)
            for (i64 first = top; first < rows; first += PANEL)
                for (i64 column = block; column < smaller(end, block + BLOCK_COLUMNS); column += PANEL)
                    for (i64 row = first; row < smaller(rows, first + PANEL); row += TILE_ROWS) {
                        next.fetch(lines_in_tile);
                        Addend here = addend;
                        if (here.data) here.data += row * here.stride + column;
                        float *to = out + row * columns + column, edge[TILE_ROWS * PANEL];
                        const bool is_whole = row + TILE_ROWS <= rows && column + PANEL <= columns;
                        tile<VECTOR_STEP, PAIR_STEP>(is_whole ? to : edge, is_whole ? columns : PANEL,
                                                     is_whole ? here : Addend{}, weight, lefts[(first - top) / PANEL],
                                                     row - first, rights[column / PANEL], length);
                        if (is_whole) continue;
                        for (i64 i = 0; i < smaller(TILE_ROWS, rows - row); i++)
                            for (i64 j = 0; j < smaller(PANEL, columns - column); j++)
                                to[i * columns + j] = edge[i * PANEL + j] +
                                                      (here.data ? here.weight * here.data[i * here.stride + j] : 0);
                    }
    }
}

// Shares the work among the threads of the caller's parallel region.
static void pack_all(const Side& right, i64 matrices) {
    const i64 groups = parts(right.count, PACKED_AT_ONCE);
#pragma omp for schedule(dynamic)
    for (i64 task = 0; task < matrices * right.chunks() * groups; task++) {
        const i64 matrix = task / groups / right.chunks(), chunk = task / groups % right.chunks();
        const i64 first = task % groups * PACKED_AT_ONCE, vectors = smaller(PACKED_AT_ONCE, right.count - first);
        right.pack(right.chunk_of(matrix, chunk) + first / PANEL, matrix, chunk, first, vectors);
    }
}

extern "C" {

int omp_get_max_threads();

i64 scratch_bytes(i64 matrices, i64 columns, i64 depth) {
    return matrices * parts(depth, CHUNK) * parts(columns, PANEL) * sizeof(Panel);
}

void pack(Panel* panels, const float* b, i64 depth, i64 columns, i64 depth_stride, i64 column_stride) {
    const Side right{b, columns, depth, 0, column_stride, depth_stride, false, panels};
#pragma omp parallel
    pack_all(right, 1);
}

// For each of a stack, out = addend_weight * addend + weight * a b. The addend may be absent, or be `out` itself.
// With no `b`, the scratch holds what `pack` made of it.
void product(float* out, Panel* scratch, const float* a, const float* b, const float* addend, const i64* sizes,
             const i64* strides, double weight, double addend_weight) {
    const i64 matrices = sizes[0], rows = sizes[1], columns = sizes[2], depth = sizes[3];
    const Side left{a, rows, depth, strides[0], strides[1], strides[2], strides[2] == 1};
    const Side right{b, columns, depth, strides[3], strides[5], strides[4], false, scratch};
    const i64 down = parts(rows, STRIP_ROWS);
    // Strips are cut only as far as the threads need more tasks, since each piece packs its rows again.
    const i64 pieces = parts(TASKS_FOR_A_THREAD * omp_get_max_threads(), matrices * down);
    const i64 span = parts(parts(columns, BLOCK_COLUMNS), pieces) * BLOCK_COLUMNS, across = parts(columns, span);
#pragma omp parallel
    {
        if (b) pack_all(right, matrices);
#pragma omp for schedule(dynamic) nowait
        for (i64 task = 0; task < matrices * down * across; task++) {
            const i64 matrix = task / (down * across), start = task / down % across * span;
            const Addend added{addend ? addend + matrix * strides[6] : nullptr, strides[7], float(addend_weight)};
            (left.by_vector ? strip<PAIRS, 1> : strip<1, PANEL>)(out + matrix * rows * columns, added, weight, left,
                right, matrix, task % down * STRIP_ROWS, start, smaller(columns, start + span));
        }
    }
}
}
