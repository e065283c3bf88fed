// What cpu.cpp and unpadded.cpp share: number types, softmax's parts, small matmuls and the parallel loop.
//
// No system header is included, so that they compile in seconds. STORED is the type of activations in memory (float or
// bf16); arithmetic is always fp32.

using i64 = long long;
struct bf16 { unsigned short bits; };
using stored = STORED;

#if defined(__AVX512F__)
constexpr int LANES = 16, TILE_ROWS = 8;
#elif defined(__AVX__)
constexpr int LANES = 8, TILE_ROWS = 4;
#else
constexpr int LANES = 4, TILE_ROWS = 4;
#endif
typedef float vec __attribute__((vector_size(LANES * 4), aligned(4), may_alias));
constexpr int BLOCK = 32;  // Head sizes are multiples of this, and rows are padded to it.

#define SIMD _Pragma("omp simd")
#define PRAGMA(text) _Pragma(#text)
#define SIMD_REDUCE(...) PRAGMA(omp simd reduction(__VA_ARGS__))
#define PARALLEL _Pragma("omp parallel for schedule(dynamic)")
#define INLINE static inline __attribute__((always_inline))

INLINE float from_bits(unsigned bits) { return __builtin_bit_cast(float, bits); }
INLINE unsigned to_bits(float value) { return __builtin_bit_cast(unsigned, value); }
INLINE float load(const float* at) { return *at; }
INLINE float load(const bf16* at) { return from_bits(unsigned(at->bits) << 16); }
INLINE void store(float* at, float value) { *at = value; }
INLINE void store(bf16* at, float value) { at->bits = (to_bits(value) + 0x8000) >> 16; }
INLINE i64 smaller(i64 a, i64 b) { return a < b ? a : b; }
INLINE i64 blocks(i64 count) { return (count + BLOCK - 1) / BLOCK; }

// e^x to 2e-7, in a form that vectorises. The floor keeps denormals, which are slow, out of later products.
INLINE float exponential(float x) {
    x = x < -50.f ? -50.f : x;
    x = x > 80.f ? 80.f : x;
    const float rounder = 12582912.f;  // Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
    float shifted = x * 1.44269504f + rounder, whole = shifted - rounder;
    float r = x - whole * 0.693359375f + whole * 2.12194440e-4f;
    float series = 1 + r * (1 + r * (.5f + r * (1 / 6.f + r * (1 / 24.f + r * (1 / 120.f + r * (1 / 720.f))))));
    return series * from_bits((to_bits(shifted) << 23) + 0x3f800000);
}

INLINE float mean_of(const float* x, i64 width) {
    float total = 0;
    SIMD_REDUCE(+ : total) for (i64 i = 0; i < width; i++) total += x[i];
    return total / width;
}

template <class T> INLINE float inverse_rms(const T* x, i64 width, float eps, float mean = 0) {
    float squares = 0;
    SIMD_REDUCE(+ : squares) for (i64 i = 0; i < width; i++) squares += (load(x + i) - mean) * (load(x + i) - mean);
    return 1 / __builtin_sqrtf(squares / width + eps);
}

// Turns x into exp(x - max), and returns the sum.
INLINE float exponentiate(float* x, i64 count, float& largest) {
    float most = -3e38f, total = 0;
    SIMD_REDUCE(max : most) for (i64 i = 0; i < count; i++) most = x[i] > most ? x[i] : most;
    SIMD_REDUCE(+ : total) for (i64 i = 0; i < count; i++) total += x[i] = exponential(x[i] - most);
    largest = most;
    return total;
}

struct Scratch {
    float *start, *next;
    explicit Scratch(i64 count) : start(new float[count + 16]()), next((float*)((i64(start) + 63) & ~63LL)) {}
    ~Scratch() { delete[] start; }
    float* take(i64 count) { return (next += count) - count; }
};

// C (+)= A B for small matrices that sit in cache. A's two strides let it be read transposed.
static void multiply(float* c, i64 c_row, const float* a, i64 a_row, i64 a_column, const float* b, i64 b_row,
                     i64 rows, i64 columns, i64 inner, bool add) {
    for (i64 column = 0; column < columns; column += 2 * LANES)
        for (i64 row = 0; row < rows; row += TILE_ROWS) {
            vec sums[TILE_ROWS][2] = {};
            for (i64 k = 0; k < inner; k++) {
                const vec* from = (const vec*)(b + k * b_row + column);
                PRAGMA(GCC unroll 8) for (int i = 0; i < TILE_ROWS; i++) {
                    float factor = a[(row + i) * a_row + k * a_column];
                    sums[i][0] += factor * from[0], sums[i][1] += factor * from[1];
                }
            }
            PRAGMA(GCC unroll 8) for (int i = 0; i < TILE_ROWS; i++) {
                vec* to = (vec*)(c + (row + i) * c_row + column);
                to[0] = add ? to[0] + sums[i][0] : sums[i][0];
                to[1] = add ? to[1] + sums[i][1] : sums[i][1];
            }
        }
}

// An exception must not leave a parallel loop. Returns 1 if scratch memory ran out.
template <class Task> static int each(i64 tasks, Task task) {
    int failed = 0;
    PARALLEL for (i64 index = 0; index < tasks; index++) {
        try { task(index); } catch (...) { failed = 1; }
    }
    return failed;
}
