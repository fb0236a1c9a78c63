// How threads share a pass. All of them run the same function, whose loops are written
//
//     SHARE(i, count) { ... }
//
// Each i goes to whichever thread asks first, and no thread leaves the loop until every i is done.
// So a slow core takes fewer, and nobody waits for a thread that is asleep and holds nothing.

#include <stdatomic.h>
#include <stdlib.h>
#include <time.h>

typedef struct Worker Worker;

typedef struct {
    _Alignas(64) atomic_long taken;  // items, counted through all the loops of the pass
    _Alignas(64) atomic_long done;
    atomic_long joined;
    long threads, room;  // each thread has `room` floats of `scratch` to itself
    float *scratch;
    void (*work)(Worker *, const void *);
    const void *job;
} Team;

struct Worker {
    Team *team;
    long start, held;  // the count at which this loop starts; how many of its items we took
    float *scratch;
};

enum { SPINS = 100000 };  // 30 µs or so. Any longer, and the other thread has likely lost its core.

static long next_item(Worker *w, long count) {
    long end = w->start + count, item = w->team->taken;
    while (item < end)
        if (atomic_compare_exchange_weak(&w->team->taken, &item, item + 1)) {
            w->held++;
            return item - w->start;
        }
    if (w->held) w->team->done += w->held;
    for (long spins = 0; w->team->done < end; spins++)
        if (spins > SPINS) nanosleep(&(struct timespec){0, 1000}, NULL);  // let it have ours
    w->start = end;
    w->held = 0;
    return -1;
}

#define SHARE(i, count) for (long i; (i = next_item(w, count)) >= 0;)

// GOMP_parallel, of the OpenMP that torch has loaded: a second pool would fight it for the cores.
void (*run_on_threads)(void (*)(void *), void *, unsigned threads, unsigned flags);

static void join(void *shared) {
    Team *team = shared;
    team->work(&(Worker){team, 0, 0, team->scratch + team->room * team->joined++}, team->job);
}

// Returns 0, or -1 if there is no memory.
static int run(void (*work)(Worker *, const void *), const void *job, long threads, long room) {
    room = (room + 15) / 16 * 16;
    Team team = {.threads = threads, .room = room, .work = work, .job = job};
    if (!(team.scratch = aligned_alloc(64, sizeof(float) * (room * threads + 16)))) return -1;
    run_on_threads(join, &team, threads, 0);
    free(team.scratch);
    return 0;
}
