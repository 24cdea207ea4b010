#include "base/machine.h"

#include <limits.h>
#include <math.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* The index'th number after `label` on the first line that starts with it.  NAN for none, "max" and -1. */
static double read_number(const char *folder, const char *file, const char *label, int index)
{
	char path[PATH_MAX + 64], line[256];
	double value = NAN;

	snprintf(path, sizeof path, "%s/%s", folder, file);
	FILE *f = fopen(path, "re");
	if (!f)
		return NAN;
	while (fgets(line, sizeof line, f)) {
		if (strncmp(line, label, strlen(label)) != 0)
			continue;
		char *at = line + strlen(label);
		for (int i = 0; i <= index; i++)
			value = strtod(at, &at);
		break;
	}
	fclose(f);
	return value > 0 ? value : NAN;
}

/* Tries the file names of both cgroup versions.  fmin passes over the NAN of those that are absent. */
static void tighten(struct bolt_cgroup_limits *limits, const char *folder)
{
	double quota2 = read_number(folder, "cpu.max", "", 0) / read_number(folder, "cpu.max", "", 1);
	double quota1 =
	        read_number(folder, "cpu.cfs_quota_us", "", 0) / read_number(folder, "cpu.cfs_period_us", "", 0);
	double bytes2 = read_number(folder, "memory.max", "", 0);
	double bytes1 = read_number(folder, "memory.limit_in_bytes", "", 0);
	double held = fmax(read_number(folder, "memory.stat", "anon ", 0),
	                   read_number(folder, "memory.stat", "total_rss ", 0));

	limits->processors = fmin(limits->processors, fmin(quota1, quota2));
	limits->memory = fmin(limits->memory, fmin(bytes1, bytes2) - fmax(held, 0));
}

struct bolt_cgroup_limits bolt_cgroup_limits(const char *membership, const char *root)
{
	struct bolt_cgroup_limits limits = { INFINITY, INFINITY };
	char line[PATH_MAX / 2], folder[PATH_MAX];
	FILE *f = fopen(membership, "re");

	if (!f)
		return limits;
	while (fgets(line, sizeof line, f)) { /* NUMBER:CONTROLLERS:PATH */
		char *rest = line;
		strsep(&rest, ":");
		const char *controllers = strsep(&rest, ":"), *path = strsep(&rest, "\n");
		if (!path)
			continue;
		snprintf(folder, sizeof folder, "%s/%s%s", root, controllers, path);
		for (char *end; (end = strrchr(folder + strlen(root), '/')); *end = '\0')
			tighten(&limits, folder);
	}
	fclose(f);
	return limits;
}

static struct bolt_cgroup_limits own_limits(void)
{
	return bolt_cgroup_limits("/proc/self/cgroup", "/sys/fs/cgroup");
}

uint32_t bolt_machine_threads(void)
{
	cpu_set_t mask;
	int allowed = sched_getaffinity(0, sizeof mask, &mask) == 0 ? CPU_COUNT(&mask) : 1;

	/* Rounded down: threads that outrun the quota are all stopped together, in the middle of a pass. */
	return (uint32_t)fmax(1, fmin(allowed, own_limits().processors));
}

size_t bolt_machine_memory(void)
{
	double available = read_number("/proc", "meminfo", "MemAvailable:", 0) * 1024;

	return (size_t)fmax(0, fmin(fmin(available, own_limits().memory), 0x1p62));
}
