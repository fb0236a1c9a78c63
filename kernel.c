// y = x wᵀ, for x (M, K) in float32 and w (N, K) in bfloat16. kernel.py builds and calls it.
//
// Verifying a draft multiplies a few rows by weights that come from memory. Torch's kernels wait
// for the weights, and then do the arithmetic. This one asks for them ahead, so the two overlap.
//
// w is cut into panels of 2·LANES outputs, each stored as K vectors of pairs. A bfloat16 is the top
// half of a float32, so a shift gives one output's weight from a pair, and a mask the other's.

#include <stdint.h>
#include <string.h>

#include "cpu/team.h"

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 12")  // so that an array of sums can live in registers

typedef float floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef unsigned pairs __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

INLINE long least(long a, long b) { return a < b ? a : b; }
INLINE long most(long a, long b) { return a > b ? a : b; }
INLINE long groups(long count, long size) { return (count + size - 1) / size; }

INLINE float total(floats v) {
    float sum = 0;
    for (int i = 0; i < LANES; i++) sum += v[i];
    return sum;
}

// A vector of which only the first n lanes may lie within the array: any width will do.
INLINE floats load(const float *from, long n) {
    if (n >= LANES) return *(const floats *)from;
    floats v = {0};
    memcpy(&v, from, n * sizeof(float));
    return v;
}

INLINE void store(float *to, floats v, long n) {
    if (n >= LANES) *(floats *)to = v;
    else { floats copy = v; memcpy(to, &copy, n * sizeof(float)); }
}

typedef struct { const pairs *panels; const float *bias; long outputs, inputs; } Matrix;

enum {
    ROWS = LANES == 16 ? 12 : 6,  // of a tile. Two sums each, and the weights, fill the registers.
    SPARE = LANES == 8 ? 4 : 10,  // up to so many leave registers for two columns at a time
    BLOCK = 96,                   // rows of x that meet all of w before the next do
    STRIP = 64,                   // columns
    AHEAD = 128,                  // how many vectors of w are on their way from memory
};
typedef float Strip[ROWS][STRIP];  // x is copied into these, so that one pointer finds every row

// Adds column k of a strip, times its weights, to the sums. It also asks for what is `ahead`.
INLINE void column(
    int rows, floats *low, floats *high, const Strip *x, const pairs *w, long k, uintptr_t ahead
) {
    // Into L2, which can await more lines at once than L1. Past an array's end, this does nothing.
    __builtin_prefetch((void *)ahead, 0, 2);
    if (rows > 6) {  // now the arithmetic is the limit, and must not wait even for the L2 cache
        __builtin_prefetch((void *)((uintptr_t)(x + 1) + k * ROWS * sizeof(float)));
        __builtin_prefetch((void *)((uintptr_t)(w + k) + 16 * sizeof(pairs)));
    }
    floats first = (floats)(w[k] << 16), second = (floats)(w[k] & 0xffff0000);
    UNROLLED for (int i = 0; i < ROWS; i++)
        if (i < rows) low[i] += (*x)[i][k] * first, high[i] += (*x)[i][k] * second;
}

// A tile of x times one panel. It is inlined for each count of rows, so the sums are registers.
// Meanwhile it fetches from `near`, and later from `far`: `pace` bytes for each column.
INLINE void tile(
    int rows, const Strip *x, const pairs *panel, long K, floats sums[ROWS][2],
    uintptr_t near, uintptr_t far, long pace
) {
    floats low[ROWS] = {0}, high[ROWS] = {0};
    for (long start = 0; start < K; start += STRIP, x++, panel += STRIP) {
        uintptr_t ahead = (start + AHEAD < K ? near : far) + start * pace;
        long count = least(STRIP, K - start);
        if (rows <= SPARE) {
            #pragma GCC unroll 2
            for (long k = 0; k < count; k++) column(rows, low, high, x, panel, k, ahead + k * pace);
        } else
            for (long k = 0; k < count; k++) column(rows, low, high, x, panel, k, ahead + k * pace);
    }
    UNROLLED for (int i = 0; i < ROWS; i++)
        if (i < rows) sums[i][0] = low[i], sums[i][1] = high[i];
}

static long matmul_room(long M, long K) {
    return groups(least(M, BLOCK), ROWS) * groups(K, STRIP) * ROWS * STRIP;
}

// Rows of x, shared evenly between as few tiles as will hold them.
static void copy_tiles(Strip *to, const float *x, long rows, long K) {
    long tiles = groups(rows, ROWS), strips = groups(K, STRIP);
    for (long t = 0, m = 0; t < tiles; t++)
        for (long i = 0; m < rows * (t + 1) / tiles; i++, m++)
            for (long k = 0; k < K; k += LANES)
                *(floats *)&to[t * strips + k / STRIP][i][k % STRIP] = load(x + m * K + k, K - k);
}

// Those tiles times panel p, into y. This thread will likely take panel p + `skip` next.
static void multiply(
    float *y, long stride, const Strip *x, long rows, Matrix w, long p, long skip, int add
) {
    long K = w.inputs, tiles = groups(rows, ROWS), pace = groups(sizeof(pairs), tiles);
    const pairs *panel = w.panels + p * K;
    for (long t = 0; t < tiles; t++, x += groups(K, STRIP)) {
        // One tile fetches just ahead of itself. Several share the fetching of the next panel.
        uintptr_t here = (uintptr_t)panel, next = here + skip * K * sizeof(pairs);
        uintptr_t near = tiles == 1 ? here + AHEAD * sizeof(pairs) : next + t * K * pace;
        uintptr_t far = tiles == 1 ? next + (AHEAD - K) * sizeof(pairs) : near;
        long count = rows * (t + 1) / tiles - rows * t / tiles;
        floats sums[ROWS][2];
        #define TILE(n) if (n <= ROWS && count == n) tile(n, x, panel, K, sums, near, far, pace)
        TILE(1); TILE(2); TILE(3); TILE(4); TILE(5); TILE(6);
        TILE(7); TILE(8); TILE(9); TILE(10); TILE(11); TILE(12);
        for (long i = 0; i < count; i++, y += stride)
            for (long half = 0, n = 2 * p * LANES; half < 2 && n < w.outputs; half++, n += LANES) {
                floats sum = sums[i][half];
                if (w.bias) sum += load(w.bias + n, w.outputs - n);
                if (add) sum += load(y + n, w.outputs - n);
                store(y + n, sum, w.outputs - n);
            }
    }
}

// y = x wᵀ + bias, or y += that. The rows of y are `stride` apart.
static void matmul(Worker *w, float *y, long stride, const float *x, long M, Matrix by, int add) {
    long panels = groups(by.outputs, 2 * LANES), copied = -1;
    SHARE(item, groups(M, BLOCK) * panels) {
        long m = item / panels * BLOCK, rows = least(BLOCK, M - m);
        if (copied != m) copy_tiles((Strip *)w->scratch, x + m * by.inputs, rows, by.inputs);
        copied = m;
        multiply(
            y + m * stride, stride, (Strip *)w->scratch, rows, by, item % panels,
            w->team->threads, add
        );
    }
}

typedef struct { const float *x; float *y; long M; Matrix by; } Product;

static void product(Worker *w, const void *job) {
    const Product *p = job;
    matmul(w, p->y, p->by.outputs, p->x, p->M, p->by, 0);
}

int linear(const float *x, const pairs *w, float *y, long M, long K, long N, int threads) {
    return run(product, &(Product){x, y, M, {w, NULL, N, K}}, threads, matmul_room(M, K));
}

// From float32 weights x (N, K) to the panels y, with zeros for the outputs past N.
static void packing(Worker *w, const void *job) {
    const Product *p = job;
    long N = p->by.outputs, K = p->by.inputs;
    SHARE(panel, groups(N, 2 * LANES))
        for (long k = 0; k < K; k += LANES) {
            pairs both[LANES], *to = (pairs *)p->y + panel * K + k;
            for (long i = 0, n = 2 * panel * LANES; i < LANES; i++, n++) {
                pairs a = {0}, b = {0};
                if (n < N) a = (pairs)load(p->x + n * K + k, K - k);
                if (n + LANES < N) b = (pairs)load(p->x + (n + LANES) * K + k, K - k);
                a += 0x7fff + (a >> 16 & 1), b += 0x7fff + (b >> 16 & 1);  // to nearest, as torch
                both[i] = a >> 16 | (b & 0xffff0000);
            }
            for (long j = 0; j < least(LANES, K - k); j++)
                for (long i = 0; i < LANES; i++) to[j][i] = both[i][j];
        }
}

int pack(const float *x, float *y, long K, long N, int threads) {
    return run(packing, &(Product){x, y, 0, {NULL, NULL, N, K}}, threads, 0);
}

// RMSNorm of M rows, with or without a gain. Each of torch's several calls outlasts all of this.
void norm(const float *x, const float *gain, float *y, long M, long K, float eps) {
    for (long m = 0; m < M; m++, x += K, y += K) {
        floats squares = {0};
        for (long k = 0; k < K; k += LANES) squares += load(x + k, K - k) * load(x + k, K - k);
        float scale = 1 / __builtin_sqrtf(total(squares) / K + eps);
        for (long k = 0; k < K; k += LANES) {
            floats scaled = load(x + k, K - k) * scale;
            if (gain) scaled *= load(gain + k, K - k);
            store(y + k, scaled, K - k);
        }
    }
}
