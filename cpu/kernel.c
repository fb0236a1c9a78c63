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
//   INT8       rounded, for guesses only. Half a lane holds one output's weights for two inputs.
//              x is rounded too, and bytes are multiplied at up to four times the rate of floats.

#include <math.h>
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
#elif LANES == 4 && defined __aarch64__
#define NEON
#include <arm_neon.h>
#endif

#define INLINE static inline __attribute__((always_inline))
#ifdef __clang__  // unrolled, an array of sums can live in registers
#define UNROLLED _Pragma("clang loop unroll(full)")
unsigned top_half = 0xffff0000;  // as a constant, it becomes a blend, on the units that multiply
#else
#define UNROLLED _Pragma("GCC unroll 12")
static const unsigned top_half = 0xffff0000;
#endif

#define VECTOR(bytes) __attribute__((vector_size(bytes * LANES), aligned(2), may_alias))
typedef float floats VECTOR(4);
typedef int ints VECTOR(4);
typedef unsigned pairs VECTOR(4);
typedef unsigned short shorts VECTOR(4);
typedef unsigned short halves VECTOR(2);

INLINE long least(long a, long b) { return a < b ? a : b; }
INLINE long most(long a, long b) { return a > b ? a : b; }
INLINE long groups(long count, long size) { return (count + size - 1) / size; }

INLINE float total(floats v) {
    float sum = 0;
    for (int i = 0; i < LANES; i++) sum += v[i];
    return sum;
}

INLINE float highest(floats v) {
    float top = v[0];
    for (int i = 1; i < LANES; i++) top = v[i] > top ? v[i] : top;
    return top;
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

// Two things that each chip does its own way. `pair_sums` multiplies bytes, w's being under 128 and
// x's signed, and adds neighbours.
#ifdef X86
typedef long long wide VECTOR(4);
typedef long long narrow VECTOR(2);
INLINE floats widened(halves h) { return X86(cvtph_ps)((narrow)h); }
INLINE shorts pair_sums(shorts w, shorts x) { return (shorts)X86(maddubs_epi16)((wide)w, (wide)x); }
#elif defined NEON
INLINE floats widened(halves h) { return vcvt_f32_f16((float16x4_t)h); }
INLINE shorts pair_sums(shorts w, shorts x) {
    int8x16_t a = (int8x16_t)w, b = (int8x16_t)x;
    return (shorts)vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b));
}
#else
INLINE floats widened(halves h) {  // of finite numbers: move the bits, and correct the exponent
    return (floats)((ints)(__builtin_convertvector(h, pairs) << 16) >> 3 & ~0x70000000) * 0x1p112f;
}
INLINE shorts pair_sums(shorts w, shorts x) {
    return (w & 255) * (((x & 255) ^ 128) - 128) + (w >> 8) * ((x >> 8 ^ 128) - 128);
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

// Column k's weights for a panel's first LANES outputs, or for its second.
INLINE floats weights(long kind, const pairs *w, long k, int second) {
    if (kind == BFLOAT16) return second ? (floats)(w[k] & top_half) : (floats)(w[k] << 16);
    if (kind == FLOAT16) return widened(((const halves *)w)[2 * k + second]);
    return (floats)w[2 * k + second];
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
    LINE = 64, PAGE = 4096,        // bytes
};

// For INT8, a strip of x and one of w are each scaled to LENGTH at most. Once rounded, they are no
// longer than 181, so by Cauchy-Schwarz their product fits a short, however it wraps on the way.
// OFFSET is added to each weight, since x86 wants one factor unsigned.
enum { LENGTH = 175, OFFSET = 64 };

typedef struct {  // x is copied into these, so that one pointer finds every row
    _Alignas(64) float x[ROWS][STRIP];  // for INT8, each holds two bytes, twice
    float units[ROWS];                  // what 1 stands for in those,
    unsigned short starts[ROWS];        // and what undoes the offsets
} Strip;

typedef struct { floats low[ROWS], high[ROWS]; shorts whole[ROWS]; } Sums;  // INT8's are whole

INLINE floats add_product(int rows, floats sum, float x, floats w) {
#if LANES == 8 && defined X86 && !defined __clang__
    if (rows > 4) {  // with few registers to spare, gcc would move the sums around
        __asm__("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(x - (floats){0}), "x"(w));
        return sum;
    }
#endif
    return sum + x * w;
}

// Adds column k of a strip, times its weights, to the sums.
INLINE void column(long kind, int rows, Sums *to, const Strip *of, const pairs *w, long k) {
    UNROLLED for (int i = 0; i < rows; i++)
        if (kind == INT8) {
            unsigned twice;
            memcpy(&twice, &of->x[i][k], sizeof twice);
            to->whole[i] += pair_sums((shorts)w[k], (shorts)((pairs){0} + twice));
        } else {
            to->low[i] = add_product(rows, to->low[i], of->x[i][k], weights(kind, w, k, 0));
            to->high[i] = add_product(rows, to->high[i], of->x[i][k], weights(kind, w, k, 1));
        }
}

// Where memory is the limit, most chips bring more of it when the next four pages are fetched side
// by side. Others want one stream, marked as used only once. backend.py times both.
enum { FOUR_PAGES, ONCE, PLAIN };
int fetching;

// A strip's columns. Meanwhile it fetches from `ahead` on, `pace` bytes for each, and mostly into
// L2, which can await more lines than L1. Past an array's end, a prefetch does nothing.
INLINE void strip(
    long kind, int rows, Sums *to, const Strip *x, const pairs *w, long count, int way,
    uintptr_t ahead, long pace
) {
    long bytes = vectors(kind) * sizeof(pairs), k = 0;
    long in_line = rows > 5 && kind != INT8 ? 1 : groups(LINE, bytes);  // unrolling takes registers
    uintptr_t pages = (ahead | (4 * PAGE - 1)) + 1, turn = ahead % (4 * PAGE) / 4;
    for (; k + in_line <= count; k += in_line, turn += PAGE + in_line * bytes / 4) {
        uintptr_t at = ahead + k * (way == ONCE ? bytes : pace);
        if (way == FOUR_PAGES) at = pages + turn % (4 * PAGE);
        UNROLLED for (long byte = 0; byte < bytes; byte += LINE)
            if (way == ONCE) __builtin_prefetch((void *)(at + byte), 0, 0);
            else __builtin_prefetch((void *)(at + byte), 0, 2);
        if (rows > 6) {  // now the arithmetic is the limit, and must not wait even for L2
            __builtin_prefetch((void *)((uintptr_t)(x + 1) + k * ROWS * sizeof(float)));
            __builtin_prefetch((void *)((uintptr_t)w + (k + 16) * bytes));
        }
        UNROLLED for (long j = 0; j < in_line; j++) column(kind, rows, to, x, w, k + j);
    }
    for (; k < count; k++) column(kind, rows, to, x, w, k);
}

// A tile of x times one panel. It is inlined for each kind and count of rows, so the sums are
// registers.
INLINE void tile(
    long kind, int rows, const Strip *x, const pairs *w, long K, floats out[ROWS][2],
    uintptr_t ahead, long pace, int alone
) {
    Sums sums = {0};
    for (; K > 0; K -= STRIP, x++, w += STRIP * vectors(kind), ahead += STRIP * pace) {
        UNROLLED for (int i = 0; i < rows; i++) sums.whole[i] = (shorts){0} + x->starts[i];
        #define ADD(way) strip(kind, rows, &sums, x, w, least(K, STRIP), way, ahead, pace)
        if (!alone || rows > SPARE) ADD(PLAIN);
        else if (fetching == ONCE) ADD(ONCE);
        else ADD(FOUR_PAGES);
        UNROLLED for (int i = 0; i < rows; i++) if (kind == INT8) {
            ints low = (ints)((pairs)sums.whole[i] << 16) >> 16, high = (ints)sums.whole[i] >> 16;
            sums.low[i] += x->units[i] * __builtin_convertvector(low, floats);
            sums.high[i] += x->units[i] * __builtin_convertvector(high, floats);
        }
    }
    UNROLLED for (int i = 0; i < rows; i++) out[i][0] = sums.low[i], out[i][1] = sums.high[i];
}

static long matmul_room(long M, long K) {
    return groups(least(M, BLOCK), ROWS) * groups(K, STRIP) * sizeof(Strip) / sizeof(float);
}

static float dot(const float *a, const float *b, long K) {
    floats sum = {0};
    for (long k = 0; k < K; k += LANES) sum += load(a + k, K - k) * load(b + k, K - k);
    return total(sum);
}

// |x|, or a little more where its squares would vanish.
INLINE float length(const float *x, long K) { return sqrtf(dot(x, x, K) + 1e-30f); }

INLINE floats nearest(floats x) { return x + 0x1.8p23f - 0x1.8p23f; }  // of the whole numbers

// Rounds x (K,) into row i of the strips. Returns how far that moved it, or a little more.
static float round_row(Strip *to, long i, const float *x, long K) {
    floats errors = {0};
    for (; K > 0; K -= 2 * STRIP, x += 2 * STRIP, to++) {
        long count = least(K, 2 * STRIP);
        floats tops = {0};
        for (long k = 0; k < count; k += LANES)
            tops = larger((floats)((pairs)load(x + k, count - k) & 0x7fffffff), tops);
        float unit = length(x, count) / LENGTH, top = highest(tops) / 127;
        to->units[i] = unit = top > unit ? top : unit;
        int whole[2 * STRIP] = {0}, sum = 0;
        for (long k = 0; k < count; k += LANES) {
            floats given = load(x + k, count - k), rounded = nearest(given * (1 / unit));
            errors += (given - rounded * unit) * (given - rounded * unit);
            *(ints *)(whole + k) = __builtin_convertvector(rounded, ints);
        }
        for (long k = 0; k < STRIP; k++) {
            unsigned twice = ((whole[2 * k] & 255) | (whole[2 * k + 1] & 255) << 8) * 0x10001u;
            memcpy(&to->x[i][k], &twice, sizeof twice);
            sum += (signed char)whole[2 * k] + (signed char)whole[2 * k + 1];
        }
        to->starts[i] = -OFFSET * sum;
    }
    return sqrtf(total(errors) + 1e-30f);
}

// Rows of x, shared evenly between as few tiles as will hold them.
static void copy_tiles(Strip *to, const float *x, long rows, Matrix w) {
    long K = w.inputs, tiles = groups(rows, ROWS);
    for (long t = 0, m = 0; t < tiles; t++, to += groups(columns(w), STRIP))
        for (long i = 0; m < rows * (t + 1) / tiles; i++, m++, x += K)
            if (w.kind == INT8) round_row(to, i, x, K);
            else
                for (long k = 0; k < K; k += LANES)
                    *(floats *)&to[k / STRIP].x[i][k % STRIP] = load(x + k, K - k);
}

// Those tiles times panel p, into y.
static void multiply(float *y, long stride, const Strip *x, long rows, Matrix w, long p, int add) {
    long K = columns(w), bytes = vectors(w.kind) * sizeof(pairs), tiles = groups(rows, ROWS);
    long pace = tiles == 1 ? bytes : groups(bytes, tiles);
    const pairs *panel = w.panels + p * K * vectors(w.kind);
    for (long i = 0; i < rows; i++) __builtin_prefetch(y + i * stride + 2 * p * LANES, 1);
    for (long t = 0, m = 0; t < tiles; t++, x += groups(K, STRIP)) {
        // One tile fetches just ahead of itself. Several share the fetching of the next panel.
        uintptr_t ahead = (uintptr_t)panel + (tiles == 1 ? AHEAD * bytes : K * (bytes + t * pace));
        long count = tiles == 1 ? rows : rows * (t + 1) / tiles - m;  // a division is slow
        floats sums[ROWS][2];
        #define OF(k, n) if (w.kind == k) tile(k, n, x, panel, K, sums, ahead, pace, tiles == 1)
        #define TILE(n) if (n <= ROWS && count == n) { \
            OF(BFLOAT16, n); OF(FLOAT16, n); OF(FLOAT32, n); OF(INT8, n); }
        TILE(1) TILE(2) TILE(3) TILE(4) TILE(5) TILE(6)
        TILE(7) TILE(8) TILE(9) TILE(10) TILE(11) TILE(12)
        for (long i = 0; i < count; i++, m++, y += stride)
            for (long half = 0, n = 2 * p * LANES; half < 2 && n < w.outputs; half++, n += LANES) {
                floats sum = sums[i][half];
                if (w.kind == INT8) sum *= *(const floats *)(w.units + n);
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
    long runs = least(items, most(1, 4 * w->team->threads * groups(M, BLOCK) - 4));
    Strip *tiles = (Strip *)w->scratch;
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

// From any other kind to INT8. With x̂ for the rounded x, and ŵ for an output's rounded weights,
//
//   w·x - ŵ·x̂ = (w - ŵ)·x + ŵ·(x - x̂),  which is within  slack·(|x| + LEVER |x - x̂|).
//
// All the roundings to float32, in both products and here, add less than (K + 8) 2^-22 |w| |x|.
enum { LEVER = 40 };  // about |w| / |w - ŵ|, so that one slack serves both terms

static void rounding(Worker *w, const void *job) {
    const Rounding *r = job;
    long K = r->from.inputs, kind = r->from.kind;
    SHARE(p, groups(r->from.outputs, 2 * LANES)) for (int half = 0; half < 2; half++) {
        const pairs *from = r->from.panels + p * K * vectors(kind);
        floats unit = (floats){0} + 1e-30f, errors = unit, squares = unit, strip = unit;
        for (long k = 0; k < K; k++) {  // for now, the unit's square
            floats square = weights(kind, from, k, half) * weights(kind, from, k, half);
            strip = strip * (float)(k % (2 * STRIP) > 0) + square;
            unit = larger(strip * (1.f / LENGTH / LENGTH), larger(square * (1.f / 63 / 63), unit));
        }
        for (long i = 0; i < LANES; i++) unit[i] = sqrtf(unit[i]);
        for (long k = 0; k < K; k++) {
            floats weight = weights(kind, from, k, half), whole = nearest(weight * (1 / unit));
            errors += (weight - whole * unit) * (weight - whole * unit), squares += weight * weight;
            pairs byte = ((pairs)__builtin_convertvector(whole, ints) + OFFSET) & 127;
            r->panels[p * groups(K, 2) + k / 2] |= byte << (half * 16 + k % 2 * 8);
        }
        for (long i = 0, n = (2 * p + half) * LANES; i < LANES; i++, n++) {
            float error = sqrtf(errors[i]), size = sqrtf(squares[i]) + error;
            error = error < size / LEVER ? size / LEVER : error;
            r->units[n] = unit[i], r->slack[n] = error + size * (K + 8) * 0x1p-22f;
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
        float scale = 1 / sqrtf(dot(x, x, K) / K + eps);
        for (long k = 0; k < K; k += LANES) {
            floats scaled = load(x + k, K - k) * scale;
            if (gain) scaled *= load(gain + k, K - k);
            store(y + k, scaled, K - k);
        }
    }
}
