// y = x wᵀ, for x (M, K) in float32 and w (N, K) in panels. kernel.py builds and calls it.
//
// Verifying a draft multiplies a few rows by weights that come from memory. Torch's kernels wait
// for the weights, and then do the arithmetic. This one asks for them ahead, so the two overlap.
//
// A panel has 2·LANES outputs, and is stored column by column. There are four kinds:
//
//   BFLOAT16   a lane holds two outputs' weights. Each is the top half of a float32.
//   FLOAT16    the outputs' weights in order. One instruction widens half of them.
//   FLOAT32    the same, in two vectors
//   INT8       rounded, for guesses only. A lane holds two outputs' weights for two inputs. x is
//              rounded to 16 bits, and whole numbers are multiplied at twice the rate of floats.

#include <stdint.h>
#include <string.h>

#include "team.h"

#if LANES == 16 && defined __AVX512BW__
#define X86(name) _mm512_##name
#elif LANES == 8 && defined __AVX2__
#define X86(name) _mm256_##name
#endif
#ifdef X86
#include <immintrin.h>
#endif

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 12")  // so that an array of sums can live in registers

#define VECTOR(bytes) __attribute__((vector_size(bytes * LANES), aligned(2), may_alias))
typedef float floats VECTOR(4);
typedef int ints VECTOR(4);
typedef unsigned pairs VECTOR(4);
typedef short shorts VECTOR(4);
typedef unsigned short halves VECTOR(2);

INLINE long least(long a, long b) { return a < b ? a : b; }
INLINE long most(long a, long b) { return a > b ? a : b; }
INLINE long groups(long count, long size) { return (count + size - 1) / size; }

INLINE float total(floats v) {
    float sum = 0;
    for (int i = 0; i < LANES; i++) sum += v[i];
    return sum;
}

INLINE floats larger(floats a, floats b) {  // b, if either is NaN
    ints first = a > b;
    return (floats)((first & (ints)a) | (~first & (ints)b));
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

// Two things that x86 does in one instruction. `pair_sums` multiplies shorts, and adds neighbours.
#ifdef X86
typedef long long wide VECTOR(4);
typedef long long narrow VECTOR(2);
INLINE floats widened(halves h) { return X86(cvtph_ps)((narrow)h); }
INLINE pairs pair_sums(pairs a, pairs b) { return (pairs)X86(madd_epi16)((wide)a, (wide)b); }
#else
INLINE floats widened(halves h) {  // of finite numbers: move the bits, and correct the exponent
    return (floats)((ints)(__builtin_convertvector(h, pairs) << 16) >> 3 & ~0x70000000) * 0x1p112f;
}
INLINE pairs pair_sums(pairs a, pairs b) {
    ints low = ((ints)(a << 16) >> 16) * ((ints)(b << 16) >> 16);
    return (pairs)(low + ((ints)a >> 16) * ((ints)b >> 16));
}
#endif

enum { BFLOAT16, FLOAT16, FLOAT32, INT8 };
typedef struct {
    const pairs *panels;
    const float *bias;
    long outputs, inputs, kind;
    const float *units;  // INT8's: what 1 stands for, in each output's weights
} Matrix;

INLINE long columns(Matrix w) { return w.kind == INT8 ? groups(w.inputs, 2) : w.inputs; }
INLINE long vectors(long kind) { return kind == FLOAT32 ? 2 : 1; }  // in a column

// Column k's weights for a panel's first LANES outputs, or for its second. INT8 gives shorts.
INLINE floats weights(long kind, const pairs *w, long k, int second) {
    if (kind == BFLOAT16) return second ? (floats)(w[k] & 0xffff0000) : (floats)(w[k] << 16);
    if (kind == FLOAT16) return widened(((const halves *)w)[2 * k + second]);
    if (kind == FLOAT32) return (floats)w[2 * k + second];
    return (floats)((shorts)(w[k] << 8 * !second) >> 8);
}

// A tile's rows have two sums each, which have to stay in registers beside the weights and x.
// AVX-512 has 32, and AVX2 and SSE have 16. NEON has 32, but gcc gives each row's x one of them.
#ifdef __aarch64__
enum { ROWS = 8 };
#else
enum { ROWS = LANES == 16 ? 12 : 6 };
#endif
enum {
    SPARE = LANES == 16 ? 10 : 4,  // up to so many rows leave time and registers to spare
    BLOCK = 96,                    // rows of x that meet all of w before the next do
    STRIP = 64,                    // columns
    AHEAD = 128,                   // how many columns of w are on their way from memory
    PAGE = 4096,                   // bytes
    LENGTH = 32000,                // of a row of x, once it is rounded for INT8
};
typedef float Strip[ROWS][STRIP];  // x is copied into these, so that one pointer finds every row
typedef struct { float units[BLOCK]; Strip strips[]; } Tiles;

INLINE floats add_product(long kind, floats sum, const float *x, floats w) {
    if (kind != INT8) return sum + *x * w;
    unsigned both;
    memcpy(&both, x, sizeof both);
    return (floats)((pairs)sum + pair_sums((pairs){0} + both, (pairs)w));
}

// Adds column k of a strip, times its weights, to the sums. It also asks for what is `ahead`.
INLINE void column(
    long kind, int rows, floats *low, floats *high, const Strip *x, const pairs *w, long k,
    uintptr_t ahead
) {
    // Into L2, which can await more lines at once than L1. Past an array's end, this does nothing.
    __builtin_prefetch((void *)ahead, 0, 2);
    if (kind == FLOAT32 && LANES == 16) __builtin_prefetch((void *)(ahead + 64), 0, 2);
    if (rows > 6) {  // now the arithmetic is the limit, and must not wait even for the L2 cache
        __builtin_prefetch((void *)((uintptr_t)(x + 1) + k * ROWS * sizeof(float)));
        __builtin_prefetch((void *)((uintptr_t)w + (k + 16) * vectors(kind) * sizeof(pairs)));
    }
    floats first = weights(kind, w, k, 0), second = weights(kind, w, k, 1);
    UNROLLED for (int i = 0; i < rows; i++) {
        low[i] = add_product(kind, low[i], &(*x)[i][k], first);
        high[i] = add_product(kind, high[i], &(*x)[i][k], second);
    }
}

// A tile of x times one panel. It is inlined for each kind and count of rows, so the sums are
// registers. Meanwhile it fetches from `ahead` on: `pace` bytes for each column.
INLINE void tile(
    long kind, int rows, const Strip *x, const pairs *w, long K, floats sums[ROWS][2],
    uintptr_t ahead, long pace, int alone
) {
    floats low[ROWS] = {0}, high[ROWS] = {0};
    for (long start = 0; start < K; start += STRIP, x++, w += STRIP * vectors(kind)) {
        long count = least(STRIP, K - start);
        if (alone && rows <= SPARE) {
            // Memory is the limit, and four streams bring more than one: so the next four pages
            // are fetched side by side.
            uintptr_t pages = (ahead | (4 * PAGE - 1)) + 1, turn = ahead % (4 * PAGE) / 4;
            for (long k = 0; k < count; k++, turn += PAGE + pace / 4)
                column(kind, rows, low, high, x, w, k, pages + turn % (4 * PAGE));
        } else
            for (long k = 0; k < count; k++)
                column(kind, rows, low, high, x, w, k, ahead + k * pace);
        ahead += count * pace;
    }
    UNROLLED for (int i = 0; i < rows; i++) sums[i][0] = low[i], sums[i][1] = high[i];
}

static long matmul_room(long M, long K) {
    return BLOCK + groups(least(M, BLOCK), ROWS) * groups(K, STRIP) * ROWS * STRIP;
}

static float squared(const float *x, long K) {
    floats squares = {0};
    for (long k = 0; k < K; k += LANES) squares += load(x + k, K - k) * load(x + k, K - k);
    return total(squares);
}

// |x|, or a little more where its squares would vanish.
INLINE float length(const float *x, long K) { return __builtin_sqrtf(squared(x, K) + 1e-30f); }

INLINE pairs nearest(floats x) { return (pairs)(x + 0x1.8p23f); }  // in its low 16 bits

// Rows of x, shared evenly between as few tiles as will hold them. For INT8, each is scaled to
// LENGTH: then every number fits a short, and by Cauchy-Schwarz every sum an int, if K < 2^18.
static void copy_tiles(Tiles *to, const float *x, long rows, Matrix w) {
    long K = w.inputs, tiles = groups(rows, ROWS);
    Strip *strips = to->strips;
    for (long t = 0, m = 0; t < tiles; t++, strips += groups(columns(w), STRIP))
        for (long i = 0; m < rows * (t + 1) / tiles; i++, m++, x += K)
            if (w.kind == INT8) {
                float scale = 1 / (to->units[m] = length(x, K) / LENGTH);
                for (long k = 0; k < K; k += LANES)
                    *(halves *)&strips[k / 2 / STRIP][i][k / 2 % STRIP] =
                        __builtin_convertvector(nearest(load(x + k, K - k) * scale), halves);
            } else
                for (long k = 0; k < K; k += LANES)
                    *(floats *)&strips[k / STRIP][i][k % STRIP] = load(x + k, K - k);
}

// Those tiles times panel p, into y.
static void multiply(float *y, long stride, const Tiles *of, long rows, Matrix w, long p, int add) {
    long K = columns(w), bytes = vectors(w.kind) * sizeof(pairs), tiles = groups(rows, ROWS);
    long pace = groups(bytes, tiles);
    const pairs *panel = w.panels + p * K * vectors(w.kind);
    const Strip *x = of->strips;
    for (long t = 0, m = 0; t < tiles; t++, x += groups(K, STRIP)) {
        // One tile fetches just ahead of itself. Several share the fetching of the next panel.
        uintptr_t ahead = (uintptr_t)panel + (tiles == 1 ? AHEAD * bytes : K * (bytes + t * pace));
        long count = rows * (t + 1) / tiles - m;
        floats sums[ROWS][2];
        #define OF(k, n) if (w.kind == k) tile(k, n, x, panel, K, sums, ahead, pace, tiles == 1)
        #define TILE(n) if (n <= ROWS && count == n) { \
            OF(BFLOAT16, n); OF(FLOAT16, n); OF(FLOAT32, n); OF(INT8, n); }
        TILE(1) TILE(2) TILE(3) TILE(4) TILE(5) TILE(6)
        TILE(7) TILE(8) TILE(9) TILE(10) TILE(11) TILE(12)
        for (long i = 0; i < count; i++, m++, y += stride)
            for (long half = 0, n = 2 * p * LANES; half < 2 && n < w.outputs; half++, n += LANES) {
                floats sum = sums[i][half];
                if (w.kind == INT8)
                    sum = __builtin_convertvector((ints)sum, floats) * of->units[m]
                        * *(const floats *)(w.units + n);
                if (w.bias) sum += load(w.bias + n, w.outputs - n);
                if (add) sum += load(y + n, w.outputs - n);
                store(y + n, sum, w.outputs - n);
            }
    }
}

// y = x wᵀ + bias, or y += that. The rows of y are `stride` apart.
//
// A thread takes a run of panels, and so reads one long stream. Runs shrink as … 7, 5, 3, 1, so
// that threads finish together even if one is slower.
static void matmul(Worker *w, float *y, long stride, const float *x, long M, Matrix by, int add) {
    long panels = groups(by.outputs, 2 * LANES), items = groups(M, BLOCK) * panels, copied = -1;
    long runs = least(items, 4 * w->team->threads);
    Tiles *tiles = (Tiles *)w->scratch;
    #define START(run) (items - items * (runs - (run)) * (runs - (run)) / (runs * runs))
    SHARE(run, runs) for (long item = START(run), end = START(run + 1); item < end; item++) {
        long m = item / panels * BLOCK, rows = least(BLOCK, M - m);
        if (copied != m) copy_tiles(tiles, x + m * by.inputs, rows, by);
        copied = m;
        multiply(y + m * stride, stride, tiles, rows, by, item % panels, add);
    }
}

typedef struct { const float *x; float *y; long M; Matrix by; } Product;

static void product(Worker *w, const void *job) {
    const Product *p = job;
    matmul(w, p->y, p->by.outputs, p->x, p->M, p->by, 0);
}

int linear(const float *x, const Matrix *w, float *y, long M, int threads) {
    return run(product, &(Product){x, y, M, *w}, threads, matmul_room(M, w->inputs));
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

typedef struct { Matrix from; pairs *panels; float *units, *slack; } Rounding;

// From any other kind to INT8. An output of the result is within slack·|x| of the true one:
//
//   w·x - ŵ·x̂ = (w - ŵ)·x + ŵ·(x - x̂),  |w - ŵ| is measured,  and  |x - x̂| ≤ √K |x| / 2 LENGTH.
//
// All the roundings to float32, in both products and here, add less than (K + 8) 2^-22 |w| |x|.
static void rounding(Worker *w, const void *job) {
    const Rounding *r = job;
    long K = r->from.inputs, kind = r->from.kind;
    float of_x = __builtin_sqrtf(K) / (2 * LENGTH) + (K + 8) * 0x1p-22f;
    SHARE(p, groups(r->from.outputs, 2 * LANES)) for (int half = 0; half < 2; half++) {
        const pairs *from = r->from.panels + p * K * vectors(kind);
        floats top = (floats){0} + 1e-30f, errors = top, squares = top;
        for (long k = 0; k < K; k++)
            top = larger((floats)((pairs)weights(kind, from, k, half) & 0x7fffffff), top);
        floats unit = top / 127, scale = 1 / unit;
        for (long k = 0; k < K; k++) {
            floats weight = weights(kind, from, k, half);
            pairs whole = nearest(weight * scale);
            floats error = weight - ((floats)whole - 0x1.8p23f) * unit;
            errors += error * error, squares += weight * weight;
            r->panels[p * groups(K, 2) + k / 2] |= (whole & 0xff) << (k % 2 * 16 + half * 8);
        }
        for (long i = 0, n = (2 * p + half) * LANES; i < LANES; i++, n++) {
            float error = __builtin_sqrtf(errors[i]), size = __builtin_sqrtf(squares[i]) + error;
            r->units[n] = unit[i], r->slack[n] = error + size * of_x;
        }
    }
}

// The panels have to be zero.
int to_int8(const Matrix *from, pairs *panels, float *units, float *slack, int threads) {
    return run(rounding, &(Rounding){*from, panels, units, slack}, threads, 0);
}

// RMSNorm of M rows, with or without a gain. Each of torch's several calls outlasts all of this.
void norm(const float *x, const float *gain, float *y, long M, long K, float eps) {
    for (long m = 0; m < M; m++, x += K, y += K) {
        float scale = 1 / __builtin_sqrtf(squared(x, K) / K + eps);
        for (long k = 0; k < K; k += LANES) {
            floats scaled = load(x + k, K - k) * scale;
            if (gain) scaled *= load(gain + k, K - k);
            store(y + k, scaled, K - k);
        }
    }
}
