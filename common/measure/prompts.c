#include "measure/prompts.h"

#include <inttypes.h>
#include <stdio.h>

#include "text/utf8.h"

#define EMBED(name, file)                                                                                     \
	__asm__(".pushsection .rodata\n" #name ": .incbin \"share/prompts/" file "\"\n.byte 0\n.popsection"); \
	extern const char name[] __attribute__((visibility("hidden"))) /* NOLINT(bugprone-macro-parentheses) */

EMBED(bolt_code_prompt, "code.txt");
EMBED(bolt_prose_prompts, "prose.txt");

static const char *const vaults[BOLT_MOST_NEEDLES] = {
	"amber", "birch", "cedar", "delta", "ember", "flint", "grove", "heron",
	"ivory", "jade",  "kelp",  "lotus", "maple", "north", "onyx",  "pearl",
};

struct bolt_str bolt_code_task(void)
{
	return bolt_trim(bolt_str(bolt_code_prompt));
}

struct bolt_str bolt_prose_task(size_t index)
{
	const char *line = bolt_prose_prompts;

	while (index--) {
		line += strcspn(line, "\n") + 1;
		line = *line ? line : bolt_prose_prompts;
	}
	return (struct bolt_str){ line, strcspn(line, "\n") };
}

static unsigned code_of(const struct bolt_haystack *h, size_t needle)
{
	return (unsigned)(1000000 + bolt_mix(~h->seed + needle) % 9000000);
}

static void add_line(struct bolt_text *out, uint64_t bits, size_t index)
{
	static const char *const parts[] = {
		"gateway", "scheduler", "storage", "mailer", "indexer", "billing", "search"
	};
	static const char *const events[] = {
		"finished a batch of records", "opened a connection to its peer", "rotated the journal",
		"retried a slow request",      "released unused buffers",         "accepted a new client",
		"wrote a checkpoint to disk",  "found nothing to clean up",       "reloaded its settings",
	};

	bolt_text_printf(out, "%02zu:%02zu The %s service %s in %u ms.\n", index / 60 % 24, index % 60,
	                 parts[bits % LEN(parts)], events[(bits >> 16) % LEN(events)], (unsigned)(bits >> 32) % 900);
}

/* Each word of padding is one token to any tokenizer. */
static void compose(struct bolt_text *out, const struct bolt_haystack *h, size_t lines, size_t padding)
{
	uint64_t state = h->seed;

	bolt_text_cut(out, 0);
	bolt_text_printf(out, "%09" PRIu64 " is the number of this log.\n", h->seed % 1000000000);
	for (size_t i = 0; i <= lines; i++) {
		for (size_t n = 0; n < h->needles; n++) {
			const size_t percent = h->position + 100 * n / h->needles;
			if (i == lines * (percent > 100 ? percent - 100 : percent) / 100)
				bolt_text_printf(out, "The code of the %s vault is %u.\n", vaults[n], code_of(h, n));
		}
		if (i < lines)
			add_line(out, bolt_random(&state), i);
	}
	bolt_text_put(out, "End");
	while (padding--)
		bolt_text_put(out, " a");
	bolt_text_put(out, "\n\n");
	bolt_text_add(out, h->task.data, h->needles ? 0 : h->task.size);
	for (size_t n = 0; n < h->needles; n++)
		bolt_text_printf(out, "%sWhat is the code of the %s vault?", n ? " " : "", vaults[n]);
}

int bolt_haystack_make(struct bolt_text *message, const struct bolt_haystack *h, bolt_counter *count, void *context,
                       struct bolt_error *e)
{
	double bare = 0, each = 40; /* tokens without any line, and of one */
	size_t lines = 0, padding = 0;

	for (int tries = 0; tries < 20; tries++) {
		compose(message, h, lines, padding);
		const ssize_t got = message->failed ? bolt_fail_memory(e) : count(context, bolt_text_str(message), e),
		              missing = (ssize_t)h->tokens - got;
		if (got < 0 || missing == 0 || (padding && missing < 0))
			return got < 0 ? -1 : 0;
		if (lines == 0 && missing < 0)
			return bolt_fail(e, "%u tokens are too few: the task alone takes %zd", h->tokens, got);
		bare = tries == 0 ? (double)got : bare;
		each = lines && !padding ? MAX(((double)got - bare) / (double)lines, 1) : each;
		if (missing > 0 && (double)missing < 3 * each)
			padding += (size_t)missing;
		else
			lines = (size_t)MAX((double)lines + (double)missing / each - 1, 0);
	}
	return 0;
}

double bolt_haystack_score(const struct bolt_haystack *h, struct bolt_str answer)
{
	size_t found = 0;
	char code[16];

	for (size_t n = 0; n < h->needles; n++) {
		snprintf(code, sizeof code, "%u", code_of(h, n));
		found += bolt_str_find(answer, code) != NULL;
	}
	return (double)found / h->needles;
}
