#include "measure/child.h"

#include <err.h>
#include <errno.h>
#include <libgen.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "format/file.h"
#include "text/utf8.h"

static void become(const struct bolt_child *c, const struct bolt_text *arguments)
{
	char *argv[128] = { 0 };
	FILE *score = fopen("/proc/self/oom_score_adj", "we");

	if (score) { /* if memory runs out, it is the one to go */
		fputs("1000", score);
		fclose(score);
	}
	prctl(PR_SET_PDEATHSIG, SIGKILL);
	for (int i = 0; i < 3; i++)
		dup2(c->streams[i], i);
	for (size_t at = 0, i = 0; at < arguments->size && i < LEN(argv) - 1; at += strlen(argv[i++]) + 1)
		argv[i] = arguments->data + at;
	execv(arguments->data, argv);
	warn("%s", arguments->data);
	_exit(1);
}

int bolt_child_start(struct bolt_child *c, const char *program, const struct bolt_option *table,
                     const char *const *words, struct bolt_str input, struct bolt_error *e)
{
	char own[BOLT_PATH_MAX] = "";
	struct bolt_text arguments = { 0 };

	*c = (struct bolt_child){ 0 };
	for (int i = 0; i < 3; i++)
		c->streams[i] = memfd_create(program, MFD_CLOEXEC);
	if (c->streams[2] < 0 || readlink("/proc/self/exe", own, sizeof own - 1) < 0 ||
	    pwrite(c->streams[0], input.data, input.size, 0) != (ssize_t)input.size)
		return bolt_fail(e, "cannot start %s: %s", program, strerror(errno));
	bolt_text_printf(&arguments, "%s/%s%c", dirname(own), program, 0);
	for (const struct bolt_option *o = table; o->name; o++) {
		const size_t before = arguments.size;
		bolt_text_printf(&arguments, "--%s=", o->name);
		if (bolt_option_spell(o, &arguments))
			bolt_text_add(&arguments, "", 1);
		else
			bolt_text_cut(&arguments, before);
	}
	for (; *words; words++)
		bolt_text_add(&arguments, *words, strlen(*words) + 1);
	const pid_t pid = arguments.failed ? -1 : fork();
	if (pid == 0)
		become(c, &arguments);
	bolt_text_free(&arguments);
	c->pid = MAX(pid, 0);
	return pid < 0 ? bolt_fail(e, "cannot start %s: %s", program, strerror(errno)) : 0;
}

bool bolt_child_runs(struct bolt_child *c)
{
	usleep(20000);
	if (c->pid && wait4(c->pid, &c->status, WNOHANG, &c->usage) != 0)
		c->pid = 0;
	return c->pid;
}

struct bolt_str bolt_child_output(struct bolt_child *c, int stream)
{
	char piece[4096];

	bolt_text_cut(&c->said, 0);
	for (ssize_t got;
	     !c->said.failed && (got = pread(c->streams[stream], piece, sizeof piece, (off_t)c->said.size)) > 0;)
		bolt_text_add(&c->said, piece, (size_t)got);
	return bolt_text_str(&c->said);
}

int bolt_child_blame(struct bolt_child *c, struct bolt_error *e)
{
	struct bolt_str said = bolt_trim_end(bolt_child_output(c, 2));
	const char *last = bolt_str_find_last(said, "\n");

	if (WIFSIGNALED(c->status))
		return bolt_fail(e, "%s",
		                 WTERMSIG(c->status) == SIGKILL ? "killed, as happens when memory runs out"
		                                                : strsignal(WTERMSIG(c->status)));
	said = last ? bolt_str_from(said, last + 1) : said;
	return bolt_fail(e, "%.*s", (int)said.size, said.data);
}

void bolt_child_close(struct bolt_child *c)
{
	if (c->pid) {
		kill(c->pid, SIGKILL);
		waitpid(c->pid, NULL, 0);
	}
	for (int i = 0; i < 3; i++)
		if (c->streams[i] > 0)
			close(c->streams[i]);
	bolt_text_free(&c->said);
}
