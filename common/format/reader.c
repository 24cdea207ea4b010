#include "format/reader.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <string.h>
#include <unistd.h>

#include "format/file.h"

void bolt_reader_open(struct bolt_reader *r, char *const *operands, int count)
{
	static char *const standard_input[] = { "-" };

	*r = (struct bolt_reader){ .operands = count ? operands : standard_input,
		                   .remaining = MAX(count, 1),
		                   .fd = -1 };
}

static void close_file(struct bolt_reader *r)
{
	if (r->fd > STDIN_FILENO)
		close(r->fd);
	r->fd = -1;
}

void bolt_reader_close(struct bolt_reader *r)
{
	close_file(r);
	bolt_text_free(&r->buffer);
}

static int open_file(struct bolt_reader *r, struct bolt_error *e)
{
	const char *path = *r->operands++;
	bool standard = strcmp(path, "-") == 0;

	r->remaining--;
	r->name = standard ? "stdin" : path;
	r->line = 0;
	r->line_ended = true;
	r->drained = false;
	r->fd = standard ? STDIN_FILENO : open(path, O_RDONLY | O_CLOEXEC);
	return r->fd < 0 ? bolt_fail(e, "%s: %s", path, strerror(errno)) : 0;
}

static int fill(struct bolt_reader *r, struct bolt_error *e)
{
	enum { PIECE = 1 << 16 };
	size_t kept = r->buffer.size - r->used;
	ssize_t got;

	if (r->used)
		memmove(r->buffer.data, r->buffer.data + r->used, kept);
	r->used = 0;
	bolt_text_cut(&r->buffer, kept);
	if (kept > BOLT_MAX_INPUT)
		return bolt_fail(e, "%s: one sequence is larger than the limit of %zu MiB", r->name,
		                 BOLT_MAX_INPUT >> 20);
	char *to = bolt_text_extend(&r->buffer, PIECE);
	if (!to)
		return bolt_fail_memory(e);
	while ((got = read(r->fd, to, PIECE)) < 0 && errno == EINTR)
		continue;
	bolt_text_cut(&r->buffer, kept + (size_t)MAX(got, 0));
	r->drained = got == 0;
	return got < 0 ? bolt_fail(e, "%s: %s", r->name, strerror(errno)) : 0;
}

/* Hands out `size` bytes, and steps over `gap` more. */
static struct bolt_str hand_out(struct bolt_reader *r, enum bolt_portion portion, size_t size, size_t gap, bool ends)
{
	struct bolt_str s = { bolt_text_str(&r->buffer).data + r->used, size };
	bool first = r->line == 0;

	r->used += size + gap;
	r->searched = 0;
	r->line += r->line_ended;
	r->line_ended = ends;
	if (portion == BOLT_READ_FILE)
		return s;
	if (ends && s.size && s.data[s.size - 1] == '\r')
		s.size--;
	return first ? bolt_skip_bom(s) : s;
}

/* Whether the buffer holds a portion. */
static bool cut(struct bolt_reader *r, enum bolt_portion portion, struct bolt_str *got)
{
	const char *start = bolt_text_str(&r->buffer).data + r->used, *at;
	size_t size = r->buffer.size - r->used, fresh = size - r->searched;

	if (portion != BOLT_READ_FILE && (at = memchr(start + r->searched, '\n', fresh)))
		*got = hand_out(r, portion, (size_t)(at - start), 1, true);
	else if (r->drained && (size || !r->line_ended || (portion == BOLT_READ_FILE && r->line == 0)))
		*got = hand_out(r, portion, size, 0, true);
	else if (portion == BOLT_READ_WORDS && (at = memrchr(start + r->searched, ' ', fresh)))
		*got = hand_out(r, portion, (size_t)(at - start), 1, false);
	else
		return r->searched = size, false;
	return true;
}

int bolt_reader_next(struct bolt_reader *r, enum bolt_portion portion, bool hurry, struct bolt_str *got,
                     struct bolt_error *e)
{
	for (;;) {
		if (r->fd < 0 && r->remaining == 0)
			return BOLT_READ_END;
		if (r->fd < 0 && open_file(r, e) < 0)
			return -1;
		if (cut(r, portion, got))
			break;
		if (r->drained)
			close_file(r);
		else if (hurry && poll(&(struct pollfd){ r->fd, POLLIN }, 1, 0) == 0)
			return BOLT_READ_LATER;
		else if (fill(r, e) < 0)
			return -1;
	}
	if (portion != BOLT_READ_FILE && (bolt_str_starts(*got, "\xff\xfe") || bolt_str_starts(*got, "\xfe\xff")))
		return bolt_fail(e, "%s: the text is UTF-16; save it as UTF-8", r->name);
	return BOLT_READ_GOT;
}

int bolt_reader_blame(const struct bolt_reader *r, struct bolt_error *e)
{
	return bolt_fail_in(e, "%s: line %zu", r->name, r->line);
}
