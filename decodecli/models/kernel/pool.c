/* A small thread pool. Parts are claimed rather than assigned, so a thread that the system has set aside holds
 * nobody up, and idle threads soon sleep, so they do not compete with torch's. */
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>

#include "kernel.h"

#define PATIENCE 2000 /* yields before an idle thread sleeps: about a millisecond, longer than the gaps in a pass */

static pthread_mutex_t caller = PTHREAD_MUTEX_INITIALIZER, bed = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t wake = PTHREAD_COND_INITIALIZER;
static atomic_long unclaimed, unfinished;
static atomic_int sleeping, wanted = 1;
static int started;

static struct {
    void (*task)(const void *, long, long);
    const void *job;
    long parts, shares;
    atomic_long taken[MAX_THREADS]; /* of each share */
} current;

/* Each thread starts with a share of neighbouring parts, so that what it fetched ahead is what it reads next. */
static long next_part(long thread) {
    for (long share = thread % current.shares;; share = (share + 1) % current.shares) {
        const long part = current.parts * share / current.shares + current.taken[share]++;
        if (part < current.parts * (share + 1) / current.shares) return part;
    }
}

static int work(long thread) {
    long left = unclaimed;
    while (left > 0 && !atomic_compare_exchange_weak(&unclaimed, &left, left - 1)) {}
    if (left <= 0) return 0;
    /* `current` is read only after a claim, and cannot change until that part is finished. */
    current.task(current.job, next_part(thread), current.parts);
    unfinished--;
    return 1;
}

static void *helper(void *number) {
    for (;;) {
        for (int idle = 0; idle < PATIENCE && (intptr_t)number < wanted; idle++) {
            if (work((intptr_t)number)) idle = 0;
            else sched_yield();
        }
        pthread_mutex_lock(&bed);
        sleeping++;
        while (!unclaimed || (intptr_t)number >= wanted) pthread_cond_wait(&wake, &bed);
        sleeping--;
        pthread_mutex_unlock(&bed);
    }
    return 0;
}

static void forget_threads(void) { /* a forked child has none of them */
    pthread_mutex_init(&caller, 0);
    pthread_mutex_init(&bed, 0);
    pthread_cond_init(&wake, 0);
    started = sleeping = unclaimed = 0;
}

static void watch_forks(void) { pthread_atfork(0, 0, forget_threads); }

static void start_helpers(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_forks);
    sigset_t all, before; /* signals belong to Python's main thread */
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    for (pthread_t thread; started + 1 < wanted; started++) {
        if (pthread_create(&thread, 0, helper, (void *)(intptr_t)(started + 1))) break;
        pthread_detach(thread);
    }
    pthread_sigmask(SIG_SETMASK, &before, 0);
}

void set_threads(int count) { wanted = count < 1 ? 1 : count > MAX_THREADS ? MAX_THREADS : count; }

int thread_count(void) { return wanted; }

void in_parallel(void (*task)(const void *, long, long), const void *job, long parts) {
    pthread_mutex_lock(&caller);
    if (started + 1 < wanted) start_helpers();
    current.task = task, current.job = job, current.parts = parts;
    current.shares = wanted;
    for (long share = 0; share < current.shares; share++) current.taken[share] = 0;
    unfinished = parts;
    unclaimed = parts;
    if (sleeping && wanted > 1) {
        pthread_mutex_lock(&bed);
        pthread_cond_broadcast(&wake);
        pthread_mutex_unlock(&bed);
    }
    while (work(0)) {}
    while (unfinished) sched_yield();
    pthread_mutex_unlock(&caller);
}
