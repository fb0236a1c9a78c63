// Chooses the target's next token exactly, while reading only half the bytes of its output matrix.
//
// A copy of the head in 8 bits gives rough logits, each within a known slack of the true one (see
// `rounding` in kernel.c). A token whose upper bound is below another's true logit cannot win. The
// few others get their true logits, from the same code and panels that the whole head uses. Noise
// is added to bounds and logits alike, and rounding a sum never reverses an order.

#include "search.c"

enum { MOST = 200 };                  // the largest top-k
enum { UNSURE = -1, UNNEEDED = -2 };  // a choice that is left to Python, and one that nothing reads

typedef struct {
    Matrix exact, rough;
    const float *slack, *hidden;   // (V,) and (N, H)
    const float *noise;            // the sampler's ring, (ring, V)
    const long *positions;         // (N,) of the rows; the choice is for the one after
    const long *history;           // (N, S) the tokens that each row's penalty is for
    const long *tokens, *parents;  // (N,) of the draft, or NULL
    float *logits;                 // (N, V), room to work in
    _Atomic long *choices;         // (N,), UNSURE at first
    long N, S, ring, top_k;
    float temperature, top_p, margin, penalty;  // min-p keeps what is within `margin` of the best
} Head;

typedef struct {
    const Head *h;
    long V;
    const long *history;
    const float *noise;
    Strip *x;
    float *rough, *exact, size;  // a rough logit is within size·slack of the true one
} Row;

INLINE int any(ints lanes) { return memcmp(&lanes, &(ints){0}, sizeof lanes); }
INLINE float penalised(const Head *h, float x) { return x < 0 ? x * h->penalty : x / h->penalty; }

// Sampler.perturb, for the tokens from t on. Past the vocabulary's end, it gives -inf.
INLINE floats perturbed(Row r, long t, floats logits, float temperature) {
    if (temperature) logits += temperature * load(r.noise + t, r.V - t);
    for (long lane = r.V - t; lane < LANES; lane++) logits[lane] = -INFINITY;
    return logits;
}

static floats true_logits(Row r, long t, float temperature) {
    multiply(r.exact, r.V, r.x, 1, r.h->exact, t / (2 * LANES), 0);
    floats found = load(r.exact + t, r.V - t);
    for (const long *seen = r.history; seen < r.history + r.h->S; seen++)
        if (*seen >= t && *seen < t + LANES) found[*seen - t] = penalised(r.h, r.exact[*seen]);
    return perturbed(r, t, found, temperature);
}

// The k best tokens, in order, and then any that ties with the last. Returns the first.
static long find(Row r, Node *best, long k, float temperature) {
    for (long j = 0; j <= k; j++) best[j] = (Node){0, 0, -INFINITY};
    for (long t = 0; t < r.V; t += LANES) {
        floats rough = perturbed(r, t, load(r.rough + t, r.V - t), temperature);
        for (int lane = 0; any(rough > best[k - 1].score) && lane < LANES; lane++)
            if (rough[lane] > best[k - 1].score) insert(best, k, (Node){t + lane, 0, rough[lane]});
    }
    float sure = INFINITY;  // k tokens have at least so much
    for (long j = 0; j < k; j++) {
        long lane = best[j].token % LANES;
        float logit = true_logits(r, best[j].token - lane, temperature)[lane];
        sure = logit < sure ? logit : sure;
    }
    for (long j = 0; j <= k; j++) best[j] = (Node){UNSURE, 0, -INFINITY};
    for (long t = 0; t < r.V; t += LANES) {
        floats high = load(r.rough + t, r.V - t) + r.size * load(r.h->slack + t, r.V - t);
        if (!any(~(perturbed(r, t, high, temperature) < sure))) continue;  // NaN rules nothing out
        floats found = true_logits(r, t, temperature);
        for (int lane = 0; lane < LANES; lane++) {
            if (!(found[lane] < INFINITY)) return UNSURE;
            if (found[lane] > best[k].score) insert(best, k + 1, (Node){t + lane, 0, found[lane]});
        }
    }
    return best->token;
}

// Sampler.restrict, with this top-k, and min-p, and then the noise.
static long restricted(Row r, long k) {
    Node best[MOST + 1];
    long choice = UNSURE;
    float T = r.h->temperature, shares[MOST], sum = 0, so_far = 0, top = -INFINITY;
    if (find(r, best, k, 0) == UNSURE) return UNSURE;
    float least = best[k - 1].score;
    if (r.h->top_p < 1) {
        for (long j = 0; j < k; j++)
            sum += shares[j] = exponential((floats){0} + (best[j].score - best->score) / T)[0];
        for (long j = 0; j < k && so_far <= r.h->top_p; j++) {
            least = best[j].score, so_far += shares[j] / sum;
            if (!(fabsf(so_far - r.h->top_p) > 2e-5f)) return UNSURE;  // rounding decides
        }
    }
    if (best->score + r.h->margin > least) least = best->score + r.h->margin;
    if (best[k].score >= least) return UNSURE;  // more are kept than the list holds
    for (const Node *x = best; x->score >= least; x++) {
        float noisy = perturbed(r, x->token, (floats){0} + x->score, T)[0];
        if (noisy > top || (noisy == top && x->token < choice)) top = noisy, choice = x->token;
    }
    return choice;
}

static long choose_one(const Head *h, long i, float *room) {
    long V = h->exact.outputs, H = h->exact.inputs;
    const float *hidden = h->hidden + i * H;
    Row r = {h, V, h->history + i * h->S, NULL, (Strip *)room, h->logits + i * V};
    if (h->temperature) r.noise = h->noise + (h->positions[i] + 1) % h->ring * V;
    r.exact = room + matmul_room(1, H);
    r.size = length(hidden, H) + LEVER * round_row(r.x, 0, hidden, H);
    copy_tiles(r.x, hidden, 1, h->exact);

    // A penalised token's upper bound is its old one, penalised, and a trifle for rounding.
    for (long j = 0; j < h->S; j++) {
        long t = r.history[j];
        if (t < 0 || t >= V) return UNSURE;
        float slack = r.size * h->slack[t], high = penalised(h, r.rough[t] + slack);
        r.exact[t] = high + fabsf(high) * 1e-6f - 0.99f * slack;  // apart, since t may come again
    }
    for (long j = 0; j < h->S; j++) r.rough[r.history[j]] = r.exact[r.history[j]];

    // A long list is dear. Most often the noise picks a token that a short list keeps, and so does
    // every longer one.
    long choice = find(r, (Node[2]){0}, 1, h->temperature);
    for (long k = 1; k < h->top_k; k *= 5)
        if (choice == restricted(r, k)) return choice;
    return h->top_k ? restricted(r, h->top_k) : choice;
}

static void screen(Worker *w, const void *job) {
    const Head *h = job;
    matmul(w, h->logits, h->exact.outputs, h->hidden, h->N, h->rough, 0);
    SHARE(i, h->N) {  // no choice is needed after a draft that is already known to be wrong
        long wanted = h->tokens && i ? h->choices[h->parents[i]] : UNSURE;
        int wrong = wanted != UNSURE && wanted != h->tokens[i];
        h->choices[i] = wrong ? UNNEEDED : choose_one(h, i, w->scratch);
    }
}

int choose(const Head *h, int threads) {
    return run(screen, h, threads, matmul_room(h->N, h->exact.inputs) + h->exact.outputs);
}
