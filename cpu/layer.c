// All the transformer layers of a pass in one call, for the target and for the drafter.
//
//   x ─┬─ rmsnorm ─ project ─ rotate ─ attend ─ o ─ + ─┬─ rmsnorm ─ gate_up ─ swiglu ─ down ─ + ─ tap
//      └────────────────────────────────────────────┘  └──────────────────────────────────────┘
//
// Each box is a function, and the four matrices go through kernel.c's matmul. `forward`, at the
// end, is the diagram. Nothing is checked here: layers.py does that. Shapes are model.py's, and
// M = b·N. A token's numbers do not depend on which other tokens share its pass.

#include "kernel.c"

typedef struct { const float *gain; float eps; } Norm;

typedef struct {
    Norm input_norm, q_norm, k_norm, post_norm;  // a layer may have no q_norm and k_norm
    Matrix qkv[3], o, gate_up, down;             // q, k and v are in one matrix, or in three
} Layer;

typedef struct { float *keys, *values; } Cached;  // each (b, g, S, d), with the strides below

typedef struct {
    long depth, b, N, H, h, g, d, F, T;  // F is the MLP's width
    long S, fresh;  // a token attends over S cached keys, and then `fresh` (N or 0) of this pass's
    long text_stride, head_stride, bias_stride;
    const Layer *layers;
    const Cached *cache;
    const long *rows;        // (N,) where the new keys and values go in the cache, or NULL
    const long *taps;        // (T,)
    const float *cos, *sin;  // (M, d), of model.Rotary
    const float *bias;       // (b, h/g·N, S + fresh), of model.Mask; NULL hides nothing
    const float *given;      // EAGLE-3's (M, 2H), which its q, k and v read in place of `normed`
    float *x, *features;     // (M, H), which is updated in place, and (M, T, H)
    float *normed, *qkv, *heads, *gate_up, *active;  // between the boxes
    long more_room;
    long first;  // the cache row at which the S keys begin
} Pass;

// e^x = 2^n e^r, with n whole and r small enough for a short series. It is 0 from -88 down.
INLINE floats exponential(floats x) {
    x = -larger((floats){0} - 88, -larger((floats){0} - 88, x));
    floats shifted = x * 1.44269504f + 12582912.f;  // adding 1.5·2^23 rounds to a whole number
    floats n = shifted - 12582912.f, r = x - n * 0.693359375f + n * 2.12194440e-4f;
    floats series = r * (1.f / 720) + 1.f / 120;
    series = (((series * r + 1.f / 24) * r + 1.f / 6) * r + 0.5f) * r * r + r + 1;
    return series * (floats)(((pairs)shifted + 127) << 23);
}

INLINE floats silu(floats x) { return x / (1 + exponential(-x)); }

static void rmsnorm(Worker *w, const Pass *p, Norm by) {
    SHARE(m, p->b * p->N) norm(p->x + m * p->H, by.gain, p->normed + m * p->H, 1, p->H, by.eps);
}

static void project(Worker *w, const Pass *p, const Layer *layer) {
    long width = (p->h + 2 * p->g) * p->d;
    const float *in = p->given ? p->given : p->normed;
    for (long i = 0, done = 0; done < width; done += layer->qkv[i++].outputs)
        matmul(w, p->qkv + done, width, in, p->b * p->N, layer->qkv[i], 0);
}

// The query and key norms, RoPE, and the write to the cache.
static void rotate(Worker *w, const Pass *p, const Layer *layer, Cached cache) {
    long h = p->h, g = p->g, d = p->d, half = d / 2;
    SHARE(m, p->b * p->N) {
        const float *cos = p->cos + m * d, *sin = p->sin + m * d;
        for (long head = 0; head < h + g; head++) {
            float *x = p->qkv + (m * (h + 2 * g) + head) * d;
            Norm by = head < h ? layer->q_norm : layer->k_norm;
            if (by.gain) norm(x, by.gain, x, 1, d, by.eps);
            for (long i = 0, j = half, n = half; n > 0; i += LANES, j += LANES, n -= LANES) {
                floats x1 = load(x + i, n), x2 = load(x + j, n);
                store(x + i, x1 * load(cos + i, n) + x2 * load(sin + i, n), n);
                store(x + j, x2 * load(cos + j, n) + x1 * load(sin + j, n), n);
            }
            if (head < h || !p->rows) continue;
            long at = m / p->N * p->text_stride + (head - h) * p->head_stride;
            memcpy(cache.keys + at + p->rows[m % p->N] * d, x, d * sizeof(float));
            memcpy(cache.values + at + p->rows[m % p->N] * d, x + g * d, d * sizeof(float));
        }
    }
}

// Attention takes a few queries that share a key head, and reads each key and value once for them.
enum { QUERIES = 3, AT_ONCE = 4 };  // their 12 sums stay in registers
#define EACH(r, j) \
    UNROLLED for (int r = 0; r < QUERIES; r++) UNROLLED for (int j = 0; j < AT_ONCE; j++)
typedef struct { const float *old, *new; long S, count, width; } Rows;  // cached, and then fresh
typedef float quad __attribute__((vector_size(16), aligned(4), may_alias));

INLINE const float *row(Rows of, long s, long d) {
    return s < of.S ? of.old + s * d : of.new + (s - of.S) * of.width;
}

// The totals of four vectors.
INLINE quad totals(const floats *v) {
    quad sums[4], halved[2];
    UNROLLED for (int j = 0; j < 4; j++) {
        sums[j] = *(const quad *)(v + j);
        UNROLLED for (int i = 1; i < LANES / 4; i++) sums[j] += ((const quad *)(v + j))[i];
    }
    UNROLLED for (int j = 0; j < 2; j++) {
        quad a = sums[2 * j], b = sums[2 * j + 1];
        halved[j] = (quad){a[0], a[1], b[0], b[1]} + (quad){a[2], a[3], b[2], b[3]};
    }
    quad a = halved[0], b = halved[1];
    return (quad){a[0], a[2], b[0], b[2]} + (quad){a[1], a[3], b[1], b[3]};
}

INLINE void dot_keys(float **scores, const float **q, Rows keys, Rows values, long d) {
    for (long s = 0; s < keys.count; s += AT_ONCE) {
        const float *key[AT_ONCE];
        floats sums[QUERIES][AT_ONCE] = {0};
        UNROLLED for (int j = 0; j < AT_ONCE; j++)
            key[j] = row(keys, least(s + j, keys.count - 1), d);
        uintptr_t later = (uintptr_t)key[0] + 4 * AT_ONCE * d * sizeof(float);
        uintptr_t value = (uintptr_t)row(values, s, d);
        for (long i = 0; i < d; i += LANES) {  // each turn fetches as much as it uses
            UNROLLED for (int j = 0; j < LANES / 4; j++, later += LINE, value += LINE)
                __builtin_prefetch((void *)later), __builtin_prefetch((void *)value, 0, 2);
            long n = d % LANES ? d - i : LANES;
            EACH(r, j) sums[r][j] += load(q[r] + i, n) * load(key[j] + i, n);
        }
        UNROLLED for (int r = 0; r < QUERIES; r++) *(quad *)(scores[r] + s) = totals(sums[r]);
    }
}

// Leaves the softmax's numerators in `scores`, which has room for a whole last vector, and returns
// their sum.
static float exponentials(float *scores, const float *bias, long count, float scale) {
    floats *v = (floats *)scores, sums = {0}, tops = sums - 1e30f;  // for a row that sees nothing
    for (long s = count; s % LANES; s++) scores[s] = -INFINITY;
    for (long s = 0; s < count; s += LANES) {
        v[s / LANES] = v[s / LANES] * scale + (bias ? load(bias + s, count - s) : (floats){0});
        tops = larger(v[s / LANES], tops);
    }
    float top = highest(tops);
    for (long i = 0; i < groups(count, LANES); i++) sums += v[i] = exponential(v[i] - top);
    return total(sums);
}

// The shares are added up here, key by key, so that a hidden key changes no rounding.
INLINE void add_values(float **out, float **shares, Rows values, long d) {
    float all[QUERIES] = {0};
    for (long s = 0; s < values.count; s++)
        UNROLLED for (int r = 0; r < QUERIES; r++) all[r] += shares[r][s];
    for (long i = 0; i < d; i += AT_ONCE * LANES) {
        floats sums[QUERIES][AT_ONCE] = {0};
        long n = d % (AT_ONCE * LANES) ? d - i : AT_ONCE * LANES;
        for (long s = 0; s < values.count; s++) EACH(r, j) if (j * LANES < n)
            sums[r][j] += shares[r][s] * load(row(values, s, d) + i + j * LANES, n - j * LANES);
        EACH(r, j) if (j * LANES < n)
            store(out[r] + i + j * LANES, sums[r][j] / (all[r] + 1e-30f), n - j * LANES);
    }
}

// softmax(q kᵀ / √d + bias) v. The heads that share a key head are R queries of one.
INLINE void attend_with(long d, Worker *w, const Pass *p, Cached cache) {
    long N = p->N, h = p->h, g = p->g, R = h / g * N, width = (h + 2 * g) * d;
    long parts = groups(R, QUERIES), count = p->S + p->fresh;
    SHARE(item, p->b * g * parts) {
        long group = item / parts % g, text = item / parts / g, end = p->bias ? 0 : count;
        const float *q[QUERIES], *bias[QUERIES] = {0};
        float *scores[QUERIES], *out[QUERIES];
        for (long r = 0; r < QUERIES; r++) {  // past the last query, that one is done again
            long query = least(item % parts * QUERIES + r, R - 1), n = query / (h / g);
            long among = query % (h / g), head = group * (h / g) + among, seen = count;
            q[r] = p->qkv + (text * N + n) * width + head * d;
            out[r] = p->heads + ((text * N + n) * h + head) * d;
            scores[r] = w->scratch + r * groups(count, LANES) * LANES;
            if (p->bias) bias[r] = p->bias + text * p->bias_stride + (among * N + n) * count;
            while (seen > end && bias[r][seen - 1] == -INFINITY) seen--;
            end = seen;
        }
        const float *own = p->qkv + text * N * width + (h + group) * d;
        long at = text * p->text_stride + group * p->head_stride + p->first * d;
        Rows keys = {NULL, own, p->S, end, width}, values = {NULL, own + g * d, p->S, end, width};
        if (p->S) keys.old = cache.keys + at, values.old = cache.values + at;
        dot_keys(scores, q, keys, values, d);
        for (long r = 0; r < QUERIES; r++) exponentials(scores[r], bias[r], end, 1 / sqrtf(d));
        add_values(out, scores, values, d);
    }
}

static void attend(Worker *w, const Pass *p, Cached cache) {  // compiled apart for the usual widths
    if (p->d == 64) attend_with(64, w, p, cache);
    else if (p->d == 128) attend_with(128, w, p, cache);
    else attend_with(p->d, w, p, cache);
}

static void swiglu(Worker *w, const Pass *p) {
    SHARE(m, p->b * p->N) for (long i = 0, F = p->F; i < F; i += LANES) {
        floats gate = load(p->gate_up + 2 * m * F + i, F - i);
        floats up = load(p->gate_up + (2 * m + 1) * F + i, F - i);
        store(p->active + m * F + i, silu(gate) * up, F - i);
    }
}

static void tap(Worker *w, const Pass *p, long layer) {
    for (long t = 0; t < p->T; t++)
        if (p->taps[t] == layer) SHARE(m, p->b * p->N)
            memcpy(p->features + (m * p->T + t) * p->H, p->x + m * p->H, p->H * sizeof(float));
}

static void forward(Worker *w, const void *job) {
    const Pass *p = job;
    long M = p->b * p->N;
    tap(w, p, -1);  // the embeddings
    for (long l = 0; l < p->depth; l++) {
        const Layer *layer = p->layers + l;
        rmsnorm(w, p, layer->input_norm);
        project(w, p, layer);
        rotate(w, p, layer, p->cache[l]);
        attend(w, p, p->cache[l]);
        matmul(w, p->x, p->H, p->heads, M, layer->o, 1);

        rmsnorm(w, p, layer->post_norm);
        matmul(w, p->gate_up, 2 * p->F, p->normed, M, layer->gate_up, 0);
        swiglu(w, p);
        matmul(w, p->x, p->H, p->active, M, layer->down, 1);
        tap(w, p, l);
    }
}

// Finds room for what lies between the boxes. Returns 0, or -1 if there is none.
static int run_pass(void (*work)(Worker *, const void *), Pass *p, int threads) {
    long M = p->b * p->N, Q = p->h * p->d, width = Q + 2 * p->g * p->d;
    p->normed = aligned_alloc(64, 64 * groups(M * (p->H + width + Q + 3 * p->F) + 1, 16));
    if (!p->normed) return -1;
    p->qkv = p->normed + M * p->H;
    p->heads = p->qkv + M * width;
    p->gate_up = p->heads + M * Q;
    p->active = p->gate_up + 2 * M * p->F;
    long for_attention = QUERIES * (p->S + p->fresh + LANES);
    long for_products = matmul_room(M, most(p->given ? 2 * p->H : p->H, most(Q, p->F)));
    int failed = run(work, p, threads, most(p->more_room, most(for_attention, for_products)));
    free(p->normed);
    return failed;
}

int layers(Pass *p, int threads) { return run_pass(forward, p, threads); }
