// y = x wᵀ, for x (M, K) in float32 and w (N, K) in bfloat16. kernel.py builds and calls it.
//
// Verifying a draft multiplies a few rows by weights that come from memory. Torch's kernels wait
// for the weights, and then do the arithmetic. This one asks for them ahead, so the two overlap.
//
// w is cut into panels of 2·LANES outputs, each stored as K vectors of pairs. A bfloat16 is the top
// half of a float32, so a shift gives one output's weight from a pair, and a mask the other's.

typedef float floats __attribute__((vector_size(4 * LANES), aligned(4)));
typedef unsigned pairs __attribute__((vector_size(4 * LANES), aligned(4)));

// Rows of x at a time. Two sums each, and the weights, fill AVX2's 16 registers or AVX-512's 32.
enum { ROWS = LANES == 16 ? 12 : 6 };

// `rows` rows of x times one panel. It is inlined for each count, so that the sums are registers.
static inline __attribute__((always_inline)) void tile(
    int rows, const float *x, const pairs *panel, float *y, long K, long N,
    const char *ahead, long pace
) {
    floats low[ROWS] = {0}, high[ROWS] = {0};
    #pragma GCC unroll 2
    for (long k = 0; k < K; k++) {
        __builtin_prefetch(ahead + k * pace);  // past the end of w, this does nothing
        floats first = (floats)(panel[k] << 16), second = (floats)(panel[k] & 0xffff0000);
        #pragma GCC unroll 12
        for (int i = 0; i < rows; i++) {
            low[i] += x[i * K + k] * first;
            high[i] += x[i * K + k] * second;
        }
    }
    #pragma GCC unroll 12
    for (int i = 0; i < rows; i++) {
        *(floats *)(y + i * N) = low[i];
        *(floats *)(y + i * N + LANES) = high[i];
    }
}

void linear(const float *x, const pairs *w, float *y, long M, long K, long N, int threads) {
    long tiles = (M + ROWS - 1) / ROWS;
    #pragma omp parallel for num_threads(threads) schedule(static)
    for (long n = 0; n < N / (2 * LANES); n++) {
        for (long t = 0; t < tiles; t++) {
            long m = M * t / tiles, rows = M * (t + 1) / tiles - m;
            // One tile fetches just ahead of itself. Several share the fetching of the next panel.
            const pairs *panel = w + n * K, *ahead = panel + (tiles == 1 ? 128 : K + K * t / tiles);
            long pace = (sizeof(pairs) + tiles - 1) / tiles;
            #define TILE(count) if (count <= ROWS && rows == count) \
                tile(count, x + m * K, panel, y + m * N + n * 2 * LANES, K, N, (char *)ahead, pace)
            TILE(1); TILE(2); TILE(3); TILE(4); TILE(5); TILE(6);
            TILE(7); TILE(8); TILE(9); TILE(10); TILE(11); TILE(12);
        }
    }
}

// RMSNorm of M rows. In torch it is several calls, each of which outlasts all of this arithmetic.
void norm(const float *x, const float *gain, float *y, long M, long K, float eps) {
    for (long m = 0; m < M; m++, x += K, y += K) {
        float squares = 0;
        #pragma omp simd reduction(+ : squares)
        for (long k = 0; k < K; k++) squares += x[k] * x[k];
        float scale = 1 / __builtin_sqrtf(squares / K + eps);
        #pragma omp simd
        for (long k = 0; k < K; k++) y[k] = x[k] * scale * gain[k];
    }
}
