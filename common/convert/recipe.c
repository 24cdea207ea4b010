/* Which type each matrix is written in. */
#include <fnmatch.h>
#include <stdlib.h>
#include <strings.h>

#include "base/yaml.h"
#include "convert/convert.h"

enum { UNKNOWN = -1, KEEP = -2, NVIDIA = -3 };

struct cooking {
	struct bolt_source *source;
	bool *settled; /* for each item */
};

static int type_named(const char *word)
{
	static const enum bolt_type types[] = { BOLT_F32,  BOLT_F16,  BOLT_BF16,  BOLT_Q8_0,
		                                BOLT_Q6_K, BOLT_Q4_K, BOLT_NVFP4, BOLT_IQ2_XXS };

	for (size_t i = 0; i < LEN(types); i++)
		if (strcasecmp(word, bolt_type_info(types[i]).name) == 0)
			return (int)types[i];
	return strcasecmp(word, "keep") == 0 ? KEEP : strcasecmp(word, "nvidia") == 0 ? NVIDIA : UNKNOWN;
}

static void set_type(struct bolt_item *item, int wanted)
{
	const enum bolt_type choices[] = { wanted == NVIDIA ? item->usual : (enum bolt_type)wanted, BOLT_Q8_0 };

	for (size_t i = 0; i < LEN(choices) && wanted != KEEP; i++) {
		if (item->size[0] % bolt_type_info(choices[i]).weights == 0 &&
		    (choices[i] != BOLT_NVFP4 || item->takes_scale)) {
			item->type = choices[i];
			return;
		}
	}
}

static int apply(struct cooking *c, const char *pattern, const char *word, struct bolt_error *e)
{
	const int type = type_named(word);
	bool *settled = c->settled, matched = false, used = false;

	if (type == UNKNOWN)
		return bolt_fail(
		        e, "'%.40s' is not one of F32, F16, BF16, Q8_0, Q6_K, Q4_K, NVFP4, IQ2_XXS, nvidia and keep",
		        word);
	for (struct bolt_item *item = c->source->items; item < c->source->items + c->source->count; item++, settled++) {
		if (item->usual == BOLT_F32 || fnmatch(pattern, item->name, FNM_CASEFOLD) != 0)
			continue;
		matched = true;
		used |= !*settled;
		if (!*settled)
			set_type(item, type);
		*settled = true;
	}
	if (!matched)
		return bolt_fail(e, "'%.60s' is the name of no matrix that can be quantised", pattern);
	return used || strcmp(pattern, "*") == 0 ? 0
	                                         : bolt_fail(e, "earlier lines take all that '%.60s' matches", pattern);
}

static int apply_line(void *cooking, const char *pattern, const yaml_node_t *value, struct bolt_error *e)
{
	return bolt_yaml_word(value) ? apply(cooking, pattern, bolt_yaml_word(value), e)
	                             : bolt_fail(e, "expected 'pattern: type'");
}

int bolt_recipe_apply(const char *recipe, struct bolt_source *s, struct bolt_error *e)
{
	yaml_document_t *kept = NULL;
	struct cooking c = { s, bolt_alloc(s->count, sizeof *c.settled, e) };
	const bool file = type_named(recipe) == UNKNOWN && (strpbrk(recipe, "./") || bolt_file_exists(recipe));
	int status = !c.settled ? -1
	             : file     ? bolt_yaml_read(recipe, &kept, apply_line, &c, e)
	                        : apply(&c, "*", recipe, e);
	if (status == 0 && !memchr(c.settled, true, s->count))
		status = bolt_fail(e, "%s: the recipe is empty", recipe);
	bolt_yaml_forget(kept);
	free(c.settled);
	return status;
}
