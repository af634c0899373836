/* A small thread pool. Parts are claimed rather than assigned, so a descheduled thread delays no other thread.
 * Idle threads soon sleep, so that they do not compete with torch's threads. */
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>

#include "kernel.h"

#define SPIN_YIELDS 2000 /* An idle thread spins for about 1 ms, which outlasts the gaps in a forward pass. */

static pthread_mutex_t call_lock = PTHREAD_MUTEX_INITIALIZER, sleep_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t wake = PTHREAD_COND_INITIALIZER;
static atomic_long unclaimed, unfinished;
static atomic_int sleeping, wanted = 1;
static int started;

static struct {
    void (*task)(const void *, long, long);
    const void *job;
    long parts, shares;
    atomic_long taken[MAX_THREADS]; /* The number of parts taken from each share. */
} current;

/* Each thread starts with a share of adjacent parts, so that the data it prefetched is the data it reads next. */
static long next_part(long thread) {
    for (long share = thread % current.shares;; share = (share + 1) % current.shares) {
        const long part = current.parts * share / current.shares + current.taken[share]++;
        if (part < current.parts * (share + 1) / current.shares) return part;
    }
}

static int run_one_part(long thread) {
    long left = unclaimed;
    while (left > 0 && !atomic_compare_exchange_weak(&unclaimed, &left, left - 1)) {}
    if (left <= 0) return 0;
    /* `current` is read only after a claim, and cannot change until that part is finished. */
    current.task(current.job, next_part(thread), current.parts);
    unfinished--;
    return 1;
}

static void *worker(void *number) {
    for (;;) {
        for (int idle = 0; idle < SPIN_YIELDS && (intptr_t)number < wanted; idle++) {
            if (run_one_part((intptr_t)number)) idle = 0;
            else sched_yield();
        }
        pthread_mutex_lock(&sleep_lock);
        sleeping++;
        while (!unclaimed || (intptr_t)number >= wanted) pthread_cond_wait(&wake, &sleep_lock);
        sleeping--;
        pthread_mutex_unlock(&sleep_lock);
    }
    return 0;
}

static void forget_threads(void) { /* A forked child inherits no worker threads. */
    pthread_mutex_init(&call_lock, 0);
    pthread_mutex_init(&sleep_lock, 0);
    pthread_cond_init(&wake, 0);
    started = sleeping = unclaimed = 0;
}

static void register_fork_handler(void) { pthread_atfork(0, 0, forget_threads); }

static void start_workers(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, register_fork_handler);
    sigset_t all, before; /* Workers block all signals, which Python's main thread must handle. */
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    for (pthread_t thread; started + 1 < wanted; started++) {
        if (pthread_create(&thread, 0, worker, (void *)(intptr_t)(started + 1))) break;
        pthread_detach(thread);
    }
    pthread_sigmask(SIG_SETMASK, &before, 0);
}

void set_threads(int count) { wanted = count < 1 ? 1 : count > MAX_THREADS ? MAX_THREADS : count; }

int thread_count(void) { return wanted; }

void in_parallel(void (*task)(const void *, long, long), const void *job, long parts) {
    pthread_mutex_lock(&call_lock);
    if (started + 1 < wanted) start_workers();
    current.task = task, current.job = job, current.parts = parts;
    current.shares = wanted;
    for (long share = 0; share < current.shares; share++) current.taken[share] = 0;
    unfinished = parts;
    unclaimed = parts;
    if (sleeping && wanted > 1) {
        pthread_mutex_lock(&sleep_lock);
        pthread_cond_broadcast(&wake);
        pthread_mutex_unlock(&sleep_lock);
    }
    while (run_one_part(0)) {}
    while (unfinished) sched_yield();
    pthread_mutex_unlock(&call_lock);
}
