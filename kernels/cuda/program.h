/* The compiler from the recorded launches of a pass to a program for the persistent kernel. */
#pragma once

#include "kernels/cuda/host.h"

/* A program in host memory. */
struct cuda_program {
	struct cuda_task tasks[MAX_TASKS];
	uint32_t row_counts[MAX_TASKS]; /* of each task's batch */
	uint32_t task_count;
};

/*
 * program.c: compiles c->launches into `program`, and sets the shared-memory layout in `args`.  Returns false if the
 * persistent kernel cannot run one of the launches.
 */
bool bolt_cuda_compile_program(const struct cuda *c, struct cuda_program *program, struct persistent_args *args);

/* dependencies.c: one more than the index of the last task before `task_index` that must precede it, or 0. */
uint32_t bolt_cuda_find_dependency(const struct cuda_program *program, uint32_t task_index);

/* Sets the dependencies of all tasks.  Returns false if the producer would read ahead what an earlier task writes. */
bool bolt_cuda_set_dependencies(struct cuda_program *program);
