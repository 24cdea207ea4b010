/* A persistent team of threads.  The caller is thread 0; the others spin briefly between jobs, then sleep. */
#pragma once

#include <pthread.h>

#include "base/base.h"

#define BOLT_MAX_THREADS 1024

/* One thread, with a stack of 1 MiB, that leaves signals to the program's own.  Returns 0 or an errno. */
int bolt_thread_spawn(pthread_t *thread, void *(*body)(void *), void *argument);

struct bolt_threads;

struct bolt_threads *bolt_threads_start(uint32_t count, struct bolt_error *e);
void bolt_threads_stop(struct bolt_threads *team);

/* Calls task(context, index, thread) once for each index below count, and returns when all have returned. */
void bolt_threads_for(struct bolt_threads *team, size_t count, void (*task)(void *, size_t, uint32_t), void *context);

/*
 * The same, but a task also learns the index that its thread will run next (count or more if it has none yet), so
 * that it can fetch that one's data meanwhile.
 */
void bolt_threads_for_ahead(struct bolt_threads *team, size_t count, void (*task)(void *, size_t, size_t, uint32_t),
                            void *context);
