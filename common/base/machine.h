/* How much of this machine the process may use. */
#pragma once

#include "base/base.h"

/* The processors in the affinity mask, cut to the cgroup's quota. */
uint32_t bolt_machine_threads(void);

/* Bytes to be had without swapping, within the cgroup's limit.  Cached files count as free. */
size_t bolt_machine_memory(void);

/*
 * The tightest limits on the cgroups that `membership` lists and on their parents, or INFINITY.  The two functions
 * above pass /proc/self/cgroup and /sys/fs/cgroup.
 */
struct bolt_cgroup_limits {
	double processors, memory;
};
struct bolt_cgroup_limits bolt_cgroup_limits(const char *membership, const char *root);
