// Drafts a tree: `observe` takes in the target's features, and `propose` finds the best drafts.
//
// After the target's weights have streamed through the caches, each of torch's small operations
// waits some 25 µs for its own code, and a round has hundreds. search.py checks the arguments.

#include "layer.c"

typedef struct {
    Pass pass;              // with no query heads; its layers hold W_k, W_v and the two norms of z
    Matrix fc;              // DFlash's fusion,
    const float *shares;    // or else DFlare's, (D, T)
} Injection;

// Drafter.fuse, before its norm: from the features to x.
static void fuse(Worker *w, const Injection *in, long layer) {
    const Pass *p = &in->pass;
    if (!in->shares && layer == 0) matmul(w, p->x, p->H, p->features, p->N, in->fc, 0);
    if (in->shares) SHARE(m, p->N) for (long i = 0; i < p->H; i += LANES) {
        floats sum = {0};
        const float *taps = p->features + m * p->T * p->H + i;
        for (long t = 0; t < p->T; t++)
            sum += in->shares[layer * p->T + t] * load(taps + t * p->H, p->H - i);
        store(p->x + m * p->H + i, sum, p->H - i);
    }
}

static void inject(Worker *w, const void *job) {
    const Pass *p = job;
    for (long l = 0; l < p->depth; l++) {
        fuse(w, job, l);
        rmsnorm(w, p, p->layers[l].input_norm);
        project(w, p, p->layers + l);
        rotate(w, p, p->layers + l, p->cache[l]);
    }
}

int observe(Injection *in, int threads) {
    in->pass.more_room = matmul_room(in->pass.N, in->fc.inputs);
    return run_pass(inject, &in->pass, threads);
}

typedef struct { long token, parent; float score; } Node;

typedef struct {
    Pass block;  // the drafter's layers, on [anchor, MASK, …]; its N is 0 for lookup alone
    Norm norm;
    Matrix up, down, frequent;             // the previous-token head, if any; the rows to score
    const float *gate;                     // the head's, if it reads lookup
    const float *embedding, *unembedding;  // the target's, (vocabulary, H)
    const float *votes, *trust;            // lookup.vote_weights, or NULL for no lookup
    const float *noise;                    // the sampler's ring, (ring, vocabulary), or NULL
    const long *text;
    long *ids, *column;  // each candidate's token, the frequent ones first; and back, or -1
    Node *nodes;         // the result: 1 + W·levels of them, best first
    long length, mask_id, vocabulary, ring, longest, W, finite;
    atomic_long levels;  // at most so many; afterwards, how many were searched
    float least_score, noise_weight, mean_boost;
    long C;  // from here on, the search's own
    float *h, *inputs, *inner, *table, *q, *boost;
    unsigned char *matches;  // (2, W, length + 1): this level's, and the next one's
} Search;

static long paths(const Search *s, long level) { return level ? s->W : 1; }

static Node *beam(const Search *s, long level) {
    return s->nodes + (level ? 1 + (level - 1) * s->W : 0);
}

static unsigned char *matches(const Search *s, long level, long path) {
    return s->matches + (level % 2 * s->W + path) * (s->length + 1);
}

// trees.Candidates, where token 0 stands for the padding; and lookup.match_lengths.
static void read_context(Search *s) {
    s->C = s->frequent.outputs;
    for (long j = 0; j <= s->length + 1; j++) {
        long token = j <= s->length ? s->text[j] : 0;
        if (s->column[token] < 0) s->ids[s->C] = token, s->column[token] = s->C++;
    }
    for (long j = 0; j <= s->length; j++) {
        long m = 0;
        while (m < least(j, s->longest) && s->text[j - 1 - m] == s->text[s->length - m]) m++;
        matches(s, 0, 0)[j] = m;
    }
}

// lookup._guess.
static void guess(const Search *s, float *sum, const unsigned char *match) {
    long H = s->block.H;
    memset(sum, 0, H * sizeof(float));
    for (long j = 0; s->votes && j <= s->length; j++)
        for (long k = 0; match[j] && k < H; k += LANES) {
            floats vote = s->votes[match[j]] * load(s->embedding + s->text[j] * H + k, H - k);
            store(sum + k, load(sum + k, H - k) + vote, H - k);
        }
}

// extras.PreviousTokenHead, for each path, into h.
static void correct(Worker *w, Search *s, long level) {
    long H = s->block.H, F = s->up.outputs, W = paths(s, level);
    const float *hidden = s->block.x + (level + 1) * H;
    SHARE(i, W) {
        memcpy(s->h + i * H, hidden, H * sizeof(float));
        float *inputs = s->inputs + i * s->up.inputs;
        memcpy(inputs, hidden, H * sizeof(float));
        memcpy(inputs + H, s->embedding + beam(s, level)[i].token * H, H * sizeof(float));
        if (s->gate) guess(s, inputs + 2 * H, matches(s, level, i));
        norm(inputs, NULL, inputs, s->up.inputs / H, H, 1e-6f);
    }
    matmul(w, s->inner, F, s->inputs, W, s->up, 0);
    SHARE(i, W) for (long k = 0; k < F; k += LANES)
        store(s->inner + i * F + k, silu(load(s->inner + i * F + k, F - k)), F - k);
    matmul(w, s->h, H, s->inner, W, s->down, 1);
}

// The logits (rows, C) of the hidden states h, into the table.
static void score(Worker *w, Search *s, const float *h, long rows) {
    long H = s->block.H, known = s->frequent.outputs;
    matmul(w, s->table, s->C, h, rows, s->frequent, 0);
    SHARE(part, groups(s->C - known, 16))
        for (long c = known + 16 * part; c < least(s->C, known + 16 * part + 16); c++)
            for (long i = 0; i < rows; i++)
                s->table[i * s->C + c] = dot(h + i * H, s->unembedding + s->ids[c] * H, H);
}

// A softmax. q has room for a whole last vector.
static void probabilities(Search *s, float *q, const float *logits) {
    memcpy(q, logits, s->C * sizeof(float));
    float scale = 1 / exponentials(q, NULL, s->C, 1);
    for (long c = 0; c < s->C; c += LANES) *(floats *)(q + c) *= scale;
}

// lookup.mix, with the lean of the corrected hidden state h, if there is one.
static void add_votes(const Search *s, float *q, const unsigned char *match, const float *h) {
    float votes = 0;
    int longest = 0;
    for (long j = 0; j <= s->length; j++)
        if (match[j]) votes += s->votes[match[j]], longest = most(longest, match[j]);
    float trust = s->trust[longest];
    if (h && trust > 0) {
        float lean = dot(h, s->gate, s->block.H) / sqrtf(s->block.H);
        trust /= trust + (1 - trust) * exponential((floats){0} - lean)[0];
    }
    for (long c = 0; c < s->C; c += LANES) *(floats *)(q + c) *= 1 - trust;
    for (long j = 0; j <= s->length; j++)
        if (match[j]) q[s->column[s->text[j]]] += s->votes[match[j]] * (trust / votes);
}

// trees._with_noise.
static void add_noise(const Search *s, float *q) {
    floats before = {0}, after = {0};
    for (long c = 0; c < s->C; c += LANES) {
        before += *(floats *)(q + c);
        after += *(floats *)(q + c) *= *(floats *)(s->boost + c);
    }
    float rest = total(before) < 1 ? 1 - total(before) : 0;
    float scale = 1 / (total(after) + rest * s->mean_boost);
    for (long c = 0; c < s->C; c += LANES) *(floats *)(q + c) *= scale;
}

static void draw_boost(Search *s, long level) {
    const float *noise = s->noise + (s->length + 1 + level) % s->ring * s->vocabulary;
    for (long c = 0; c < groups(s->C, LANES) * LANES; c++)
        s->boost[c] = c < s->C ? noise[s->ids[c]] : 0;
    for (long c = 0; c < s->C; c += LANES)
        *(floats *)(s->boost + c) = exponential(*(floats *)(s->boost + c) * s->noise_weight);
}

// Puts a node among `count` that are sorted, behind its equals. The last one drops out.
static void insert(Node *sorted, long count, Node node) {
    long i = count - 1;
    for (; i > 0 && sorted[i - 1].score < node.score; i--) sorted[i] = sorted[i - 1];
    sorted[i] = node;
}

// The W best extensions of this level's paths, and then lookup.extend for each.
static void extend(Search *s, long level) {
    long slots = s->block.N - 1, W = s->W;
    Node *from = beam(s, level), *best = beam(s, level + 1);
    for (long i = 0; i < W; i++) best[i] = (Node){0, from - s->nodes, 0};
    if (s->noise) draw_boost(s, level);
    for (long i = 0; i < paths(s, level); i++) {
        if (level < slots) probabilities(s, s->q, s->table + (s->up.panels ? i : level) * s->C);
        else memset(s->q, 0, groups(s->C, LANES) * sizeof(floats));
        if (s->q[0] != s->q[0]) s->finite = 0;
        const float *h = s->gate && level < slots ? s->h + i * s->block.H : NULL;
        if (s->votes) add_votes(s, s->q, matches(s, level, i), h);
        if (s->noise) add_noise(s, s->q);
        float score = from[i].score, bar = best[W - 1].score;
        for (long c = 0; c < s->C; c++)
            if (score * s->q[c] > bar) {
                float q = s->q[c] < 1 ? s->q[c] : 1;
                insert(best, W, (Node){s->ids[c], from + i - s->nodes, score * q});
                bar = best[W - 1].score;
            }
    }
    if (best[0].score <= s->least_score) s->levels = level + 1;
    for (long i = 0; s->votes && i < W; i++) {
        const unsigned char *old = matches(s, level, s->nodes + best[i].parent - from);
        unsigned char *grown = matches(s, level + 1, i);
        grown[0] = 0;
        for (long j = 0; j < s->length; j++)
            grown[j + 1] = s->text[j] == best[i].token ? least(old[j] + 1, s->longest) : 0;
    }
}

static void search(Worker *w, const void *job) {
    Search *s = (Search *)job;
    long H = s->block.H, slots = s->block.N - 1;
    if (slots > 0) {
        forward(w, &s->block);
        float *hidden = s->block.x + H;  // all but the anchor's
        SHARE(once, 1) norm(hidden, s->norm.gain, hidden, slots, H, s->norm.eps);
        if (!s->up.panels) score(w, s, hidden, slots);  // every path sees the same slots
    }
    for (long level = 0; level < s->levels; level++) {
        if (level < slots && s->up.panels) correct(w, s, level), score(w, s, s->h, paths(s, level));
        SHARE(once, 1) extend(s, level);
    }
}

// Best first. No node outscores its parent, and equals keep their order, so any start is a tree.
static void sort_nodes(Node *nodes, long count, long *place) {
    for (long i = 0; i < count; i++) {
        place[i] = 0;
        for (long j = 0; j < count; j++)
            place[i] += j < i ? nodes[j].score >= nodes[i].score : nodes[j].score > nodes[i].score;
    }
    Node *sorted = (Node *)(place + count);
    for (long i = 0; i < count; i++)
        sorted[place[i]] = (Node){nodes[i].token, place[nodes[i].parent], nodes[i].score};
    memcpy(nodes, sorted, count * sizeof(Node));
}

// Returns 0, -1 if there is no memory, or 1 if the text has a token that is none.
int propose(Search *s, int threads) {
    long H = s->block.H, W = s->W, B = s->block.N, C = s->frequent.outputs + s->length + 2 + LANES;
    for (long j = 0; j <= s->length; j++)
        if (s->text[j] < 0 || s->text[j] >= s->vocabulary) return 1;
    float *room = malloc(sizeof(float) * (W * (4 * H + s->up.outputs) + (W + B + 2) * C));
    long *place = malloc((1 + W * s->levels) * (sizeof(long) + sizeof(Node)));
    int failed = -1;
    if ((s->matches = malloc(2 * W * (s->length + 1))) && room && place) {
        s->h = room, s->inputs = s->h + W * H, s->inner = s->inputs + 3 * W * H;
        s->q = s->inner + W * s->up.outputs, s->boost = s->q + C, s->table = s->boost + C;
        s->nodes[0] = (Node){s->text[s->length], 0, 1};
        s->finite = 1;
        for (long m = 0, token = s->nodes[0].token; m < B; m++, token = s->mask_id)
            memcpy(s->block.x + m * H, s->embedding + token * H, H * sizeof(float));
        read_context(s);
        s->block.more_room = matmul_room(W + B, 3 * H + s->up.outputs);
        failed = run_pass(search, &s->block, B ? threads : 1);
        if (!failed) sort_nodes(s->nodes, 1 + W * s->levels, place);
        for (long c = s->frequent.outputs; c < s->C; c++) s->column[s->ids[c]] = -1;
    }
    free(room), free(place), free(s->matches);
    return failed;
}
