/* Options from a YAML file. */
#include <strings.h>

#include "base/options.h"

static int set_flag(bool *target, const char *word, struct bolt_error *e)
{
	static const char *const words[] = { "false", "true", "no", "yes", "off", "on" };

	for (size_t i = 0; i < LEN(words); i++) {
		if (strcasecmp(word, words[i]) != 0)
			continue;
		*target = i % 2;
		return 0;
	}
	return bolt_fail(e, "'%s' is not true or false", word);
}

static int set_value(const struct bolt_option *o, yaml_document_t *document, const yaml_node_t *value,
                     struct bolt_error *e)
{
	struct bolt_text joined = { 0 };
	int status = 0;

	if (bolt_yaml_word(value))
		return o->kind == BOLT_FLAG ? set_flag(o->target, bolt_yaml_word(value), e)
		                            : bolt_option_set(o, bolt_yaml_word(value), e);
	if (value->type != YAML_SEQUENCE_NODE || (o->kind != BOLT_COUNTS && o->kind != BOLT_STRINGS))
		return bolt_fail(e, "it takes one value");
	for (yaml_node_item_t *at = value->data.sequence.items.start; at < value->data.sequence.items.top && !status;
	     at++) {
		const char *word = bolt_yaml_word(yaml_document_get_node(document, *at));
		if (!word)
			status = bolt_fail(e, "it takes a plain list");
		else if (o->kind == BOLT_STRINGS)
			status = bolt_option_set(o, word, e);
		else
			bolt_text_printf(&joined, "%s%s", joined.size ? "," : "", word);
	}
	if (status == 0 && o->kind == BOLT_COUNTS)
		status = bolt_option_set(o, bolt_text_str(&joined).data, e);
	bolt_text_free(&joined);
	return status;
}

struct reading {
	const struct bolt_option *table;
	yaml_document_t **document;
	uint64_t given;
};

static int set_named(void *reading, const char *name, const yaml_node_t *value, struct bolt_error *e)
{
	struct reading *r = reading;
	const struct bolt_option *o = r->table;

	while (o->name && strcasecmp(o->name, name) != 0)
		o++;
	if (!o->name)
		return bolt_fail(e, "there is no setting '%.40s'", name);
	if (r->given >> (o - r->table) & 1)
		return bolt_fail(e, "%s is set twice", o->name);
	r->given |= (uint64_t)1 << (o - r->table);
	return set_value(o, *r->document, value, e) < 0 ? bolt_fail_in(e, "%s", o->name) : 0;
}

int bolt_options_read(const char *path, const struct bolt_option *table, yaml_document_t **kept, struct bolt_error *e)
{
	return bolt_yaml_read(path, kept, set_named, &(struct reading){ table, kept }, e);
}
