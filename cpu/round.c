// The target's choice of token, as its whole head would make it, from half the bytes.
//
// A copy of the head in 8 bits gives rough logits, each within slack·|h| of the true one (see
// `rounding` in kernel.c). A token whose upper bound is below another's lower bound cannot win.
// The few others get their true logits, from the same code and panels that the whole head uses.
// Noise is added to bounds and logits alike, and rounding a sum never reverses an order.

#include "search.c"

typedef struct {
    Matrix exact, rough;
    const float *slack, *hidden;  // (V,) and (N, H)
    const float *noise;           // the sampler's ring, (ring, V)
    const long *positions;        // (N,) of the rows; the choice is for the one after
    float *logits;                // (N, V), room to work in
    long *choices;                // (N,), with -1 where the best logit is not finite
    long N, ring;
    float temperature;
} Head;

// Sampler.perturb, for row i's tokens from t on. Past the vocabulary's end, it gives -inf.
INLINE floats perturbed(const Head *h, long i, long t, floats logits) {
    long V = h->exact.outputs;
    if (h->temperature)
        logits += h->temperature * load(h->noise + (h->positions[i] + 1) % h->ring * V + t, V - t);
    for (long lane = V - t; lane < LANES; lane++) logits[lane] = -__builtin_inff();
    return logits;
}

static long choose_one(const Head *h, long i, Tiles *tiles) {
    long V = h->exact.outputs, H = h->exact.inputs, choice = -1;
    float *logits = h->logits + i * V, size = length(h->hidden + i * H, H);
    #define BOUND(by) perturbed(h, i, t, load(logits + t, V - t) + by * load(h->slack + t, V - t))

    float sure = -__builtin_inff(), best = sure;  // some token has at least `sure`
    floats lows = (floats){0} + sure;
    for (long t = 0; t < V; t += LANES) lows = larger(BOUND(-size), lows);
    for (int lane = 0; lane < LANES; lane++) sure = lows[lane] > sure ? lows[lane] : sure;

    copy_tiles(tiles, h->hidden + i * H, 1, h->exact);
    for (long t = 0; t < V; t += LANES) {
        ints open = ~(BOUND(size) < sure);  // so that NaN rules nothing out
        if (!memcmp(&open, &(ints){0}, sizeof open)) continue;
        multiply(logits, V, tiles, 1, h->exact, t / (2 * LANES), 0);
        floats found = perturbed(h, i, t, load(logits + t, V - t));
        for (int lane = 0; lane < LANES; lane++) {
            if (!(found[lane] < __builtin_inff())) return -1;
            if (found[lane] > best) best = found[lane], choice = t + lane;  // the first of equals
        }
    }
    return choice;
}

static void screen(Worker *w, const void *job) {
    const Head *h = job;
    matmul(w, h->logits, h->exact.outputs, h->hidden, h->N, h->rough, 0);
    SHARE(i, h->N) h->choices[i] = choose_one(h, i, (Tiles *)w->scratch);
}

int choose(const Head *h, int threads) {
    return run(screen, h, threads, matmul_room(h->N, h->exact.inputs));
}
