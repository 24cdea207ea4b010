#include "base/threads.h"

#include <linux/futex.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

/*
 * A pass has some 600 jobs, microseconds apart: waiting is a spin, then a yield in case the machine is crowded.  A
 * member that has yielded may be away for milliseconds, so the caller does the part of any that has not begun.
 */
enum { SPINS = 256, YIELDS = 2048, STACK_BYTES = 1 << 20 };

struct job {
	size_t count;
	void (*task)(void *, size_t, uint32_t);
	void (*task_ahead)(void *, size_t, size_t, uint32_t);
	void *context;
};

struct member {
	struct bolt_threads *team;
	pthread_t thread;
	uint32_t index;
	atomic_uint begun; /* the last job in which someone has begun its part */
	char rest_of_line[104];
};

/* A word that threads wait on. */
struct signal {
	atomic_uint value, sleepers;
	char rest_of_line[120];
};

struct bolt_threads {
	struct signal started, finished; /* counts of jobs, and of members' parts in them */
	atomic_size_t next;
	char rest_of_line[120];
	struct job job;
	uint32_t count;
	atomic_bool stopping;
	struct member members[];
};

static void relax(void)
{
#if defined(__x86_64__)
	__builtin_ia32_pause();
#elif defined(__aarch64__)
	__asm__ volatile("yield");
#endif
}

/* Returns the first other value. */
static unsigned await_change(struct signal *s, unsigned old)
{
	unsigned seen;

	for (unsigned tries = 0; (seen = atomic_load(&s->value)) == old; tries++) {
		if (tries < SPINS) {
			relax();
		} else if (tries < SPINS + YIELDS) {
			sched_yield();
		} else {
			atomic_fetch_add(&s->sleepers, 1);
			syscall(SYS_futex, &s->value, FUTEX_WAIT_PRIVATE, seen, NULL, NULL, 0);
			atomic_fetch_sub(&s->sleepers, 1);
		}
	}
	return seen;
}

static void advance(struct signal *s)
{
	atomic_fetch_add(&s->value, 1);
	if (atomic_load(&s->sleepers))
		syscall(SYS_futex, &s->value, FUTEX_WAKE_PRIVATE, INT32_MAX, NULL, NULL, 0);
}

static size_t claim(struct bolt_threads *team)
{
	return atomic_fetch_add_explicit(&team->next, 1, memory_order_relaxed);
}

/* Each part starts on its own index, so claiming ahead cannot leave another without work. */
static void work(struct bolt_threads *team, uint32_t part, uint32_t thread)
{
	const struct job job = team->job;

	for (size_t index = part, next; index < job.count; index = next) {
		if (job.task) {
			job.task(job.context, index, thread);
			next = claim(team);
		} else {
			next = claim(team);
			job.task_ahead(job.context, index, next, thread);
		}
	}
}

static void try_part(struct member *owner, unsigned job, uint32_t thread)
{
	unsigned before = job - 1;

	if (atomic_load(&owner->begun) == before && atomic_compare_exchange_strong(&owner->begun, &before, job)) {
		work(owner->team, owner->index, thread);
		advance(&owner->team->finished);
	}
}

static void *serve(void *argument)
{
	struct member *self = argument;

	for (unsigned job = 0;;) {
		job = await_change(&self->team->started, job);
		if (self->team->stopping)
			return NULL;
		try_part(self, job, self->index);
	}
}

static void run(struct bolt_threads *team, struct job job)
{
	team->job = job;
	atomic_store_explicit(&team->next, team->count, memory_order_relaxed);
	if (job.count > 1)
		advance(&team->started);
	work(team, 0, 0);
	const unsigned jobs = atomic_load(&team->started.value), parts = jobs * (team->count - 1);
	for (uint32_t i = 1; i < team->count && atomic_load(&team->finished.value) != parts; i++)
		try_part(&team->members[i], jobs, 0);
	for (unsigned done = atomic_load(&team->finished.value); done != parts;)
		done = await_change(&team->finished, done);
}

void bolt_threads_for(struct bolt_threads *team, size_t count, void (*task)(void *, size_t, uint32_t), void *context)
{
	run(team, (struct job){ .count = count, .task = task, .context = context });
}

void bolt_threads_for_ahead(struct bolt_threads *team, size_t count, void (*task)(void *, size_t, size_t, uint32_t),
                            void *context)
{
	run(team, (struct job){ .count = count, .task_ahead = task, .context = context });
}

int bolt_thread_spawn(pthread_t *thread, void *(*body)(void *), void *argument)
{
	pthread_attr_t attributes;
	sigset_t all, before;

	pthread_attr_init(&attributes);
	pthread_attr_setstacksize(&attributes, STACK_BYTES);
	sigfillset(&all);
	pthread_sigmask(SIG_SETMASK, &all, &before); /* for the new thread to inherit */
	int failure = pthread_create(thread, &attributes, body, argument);
	pthread_sigmask(SIG_SETMASK, &before, NULL);
	pthread_attr_destroy(&attributes);
	return failure;
}

struct bolt_threads *bolt_threads_start(uint32_t count, struct bolt_error *e)
{
	struct bolt_threads *team = bolt_alloc(1, sizeof *team + count * sizeof team->members[0], e);
	int failure = 0;

	if (!team)
		return NULL;
	for (team->count = 1; team->count < count; team->count++) {
		struct member *m = &team->members[team->count];
		*m = (struct member){ .team = team, .index = team->count };
		if ((failure = bolt_thread_spawn(&m->thread, serve, m)))
			break;
	}
	if (!failure)
		return team;
	bolt_error_set(e, "cannot start %u threads: %s", count, strerror(failure));
	bolt_threads_stop(team);
	return NULL;
}

void bolt_threads_stop(struct bolt_threads *team)
{
	if (!team)
		return;
	team->stopping = true;
	advance(&team->started);
	for (uint32_t i = 1; i < team->count; i++)
		pthread_join(team->members[i].thread, NULL);
	free(team);
}
