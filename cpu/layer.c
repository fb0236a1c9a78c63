// All the layers of a pass in one call: model.Layer, for the target and for the drafter.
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
    long (*spans)[2], more_room;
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

// For each row of the mask: the keys that it all sees end at [0], and those that it sees at [1].
static void find_spans(Worker *w, const Pass *p) {
    long R = p->h / p->g * p->N, keys = p->S + p->fresh;
    SHARE(text, p->b) for (long r = 0; r < R; r++) {
        long row = text * p->bias_stride + r * keys, clear = p->bias ? 0 : keys, end = keys;
        while (clear < keys && p->bias[row + clear] == 0) clear++;
        while (end > clear && p->bias[row + end - 1] == -__builtin_inff()) end--;
        p->spans[text * R + r][0] = clear, p->spans[text * R + r][1] = end;
    }
}

// In attention each lane is one query, so a key or a value is read once for all of them.
enum { AT_ONCE = 8, KEY_BLOCK = 64 };
typedef struct { const float *keys, *values; long count, stride; } Stretch;

static void dot_keys(floats *scores, const floats *q, Stretch of, long d) {
    for (long s = 0; s < of.count; s += AT_ONCE) {
        const float *key[AT_ONCE];
        floats sums[AT_ONCE] = {0};
        UNROLLED for (int j = 0; j < AT_ONCE; j++)
            key[j] = of.keys + least(s + j, of.count - 1) * of.stride;
        uintptr_t later = (uintptr_t)(key[0] + 2 * AT_ONCE * of.stride);
        uintptr_t values = (uintptr_t)(of.values + s * of.stride);
        for (long i = 0; i < d; i += 2) {  // d is even. Each turn uses 64 bytes, and fetches 64.
            __builtin_prefetch((void *)(later + i * 32));
            __builtin_prefetch((void *)(values + i * 32), 0, 2);
            UNROLLED for (int j = 0; j < AT_ONCE; j++) sums[j] += key[j][i] * q[i];
            UNROLLED for (int j = 0; j < AT_ONCE; j++) sums[j] += key[j][i + 1] * q[i + 1];
        }
        UNROLLED for (int j = 0; j < AT_ONCE; j++) scores[s + j] = sums[j];
    }
}

// Leaves the numerators in `scores`, and returns the denominator.
static floats softmax(floats *scores, long count) {
    floats top = (floats){0} - 1e30f, sum = (floats){0} + 1e-30f;  // for a row that sees nothing
    for (long s = 0; s < count; s++) top = larger(scores[s], top);
    for (long s = 0; s < count; s++) sum += scores[s] = exponential(scores[s] - top);
    return sum;
}

INLINE void add_columns(int n, floats *out, const floats *shares, const float *v, Stretch of) {
    floats sums[AT_ONCE];
    UNROLLED for (int j = 0; j < n; j++) sums[j] = out[j];
    for (long s = 0; s < least(KEY_BLOCK, of.count); s++, v += of.stride)
        UNROLLED for (int j = 0; j < n; j++) sums[j] += v[j] * shares[s];
    UNROLLED for (int j = 0; j < n; j++) out[j] = sums[j];
}

static void add_values(floats *out, const floats *shares, Stretch of, long d) {
    for (long s = 0; of.count > 0; s += KEY_BLOCK, of.count -= KEY_BLOCK) {
        const float *v = of.values + s * of.stride;
        long i = 0;
        for (; i + AT_ONCE <= d; i += AT_ONCE) add_columns(AT_ONCE, out + i, shares + s, v + i, of);
        for (; i < d; i++) add_columns(1, out + i, shares + s, v + i, of);
    }
}

// softmax(q kᵀ / √d + bias) v. As in model.Mask, the heads that share a key head are R rows of one.
static void attend(Worker *w, const Pass *p, Cached cache) {
    long N = p->N, h = p->h, g = p->g, d = p->d, R = h / g * N, width = (h + 2 * g) * d;
    floats *q = (floats *)w->scratch, *out = q + d, *scores = out + d;
    SHARE(item, p->b * g * groups(R, LANES)) {
        long first = item % groups(R, LANES) * LANES, lanes = least(LANES, R - first);
        long group = item / groups(R, LANES) % g, text = item / groups(R, LANES) / g;
        long token[LANES], head[LANES], end = 0, (*spans)[2] = p->spans + text * R + first;
        memset(q, 0, 2 * d * sizeof(floats));
        for (long r = 0; r < lanes; r++) {
            token[r] = text * N + (first + r) % N, head[r] = group * (h / g) + (first + r) / N;
            for (long i = 0; i < d; i++) q[i][r] = p->qkv[token[r] * width + head[r] * d + i];
            if (spans[r][1] > end) end = spans[r][1];
        }
        for (long i = 0; i < d; i++) q[i] *= 1 / __builtin_sqrtf(d);

        const float *own = p->qkv + text * N * width + (h + group) * d;
        long at = text * p->text_stride + group * p->head_stride + p->first * d;
        long S = least(p->S, end);
        Stretch old = {0}, new = {own, own + g * d, end - S, width};
        if (S) old = (Stretch){cache.keys + at, cache.values + at, S, d};
        dot_keys(scores, q, old, d);
        dot_keys(scores + S, q, new, d);
        for (long r = 0; r < lanes; r++) {
            long row = text * p->bias_stride + (first + r) * (p->S + p->fresh);
            for (long s = spans[r][0]; s < end; s++) scores[s][r] += p->bias[row + s];
        }
        floats sum = softmax(scores, end);
        add_values(out, scores, old, d);
        add_values(out, scores + S, new, d);

        for (long i = 0; i < d; i++) out[i] /= sum;
        for (long r = 0; r < lanes; r++)
            for (long i = 0; i < d; i++) p->heads[(token[r] * h + head[r]) * d + i] = out[i][r];
    }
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
    find_spans(w, p);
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
    p->spans = malloc((M * (p->h / p->g) + 1) * sizeof *p->spans);
    p->normed = aligned_alloc(64, 64 * groups(M * (p->H + width + Q + 3 * p->F) + 1, 16));
    int failed = -1;
    if (p->spans && p->normed) {
        p->qkv = p->normed + M * p->H;
        p->heads = p->qkv + M * width;
        p->gate_up = p->heads + M * Q;
        p->active = p->gate_up + 2 * M * p->F;
        long for_attention = LANES * (2 * p->d + p->S + p->fresh + AT_ONCE);
        long for_products = matmul_room(M, most(p->given ? 2 * p->H : p->H, most(Q, p->F)));
        failed = run(work, p, threads, most(p->more_room, most(for_attention, for_products)));
    }
    free(p->spans);
    free(p->normed);
    return failed;
}

int layers(Pass *p, int threads) { return run_pass(forward, p, threads); }
