/* The tokenizer that a tokenizer.json describes.  One that would need a step we lack is refused. */
#include <libgen.h>

#include "text/encode.h"

static bool is_type(const json_t *step, const char *type)
{
	return bolt_json_is(json_object_get(step, "type"), type);
}

static bool is_set(const json_t *object, const char *key)
{
	return json_is_true(json_object_get(object, key));
}

static int choose_splitter(struct bolt_vocab *v, const json_t *pre, struct bolt_error *e)
{
	const json_t *steps = json_object_get(pre, "pretokenizers"), *first = json_array_get(steps, 0);
	const json_t *last = steps ? json_array_get(steps, json_array_size(steps) - 1) : pre;
	bool bytes = is_type(last, "ByteLevel") && !is_set(last, "add_prefix_space") && json_array_size(steps) <= 2;
	bool splits = !json_is_false(json_object_get(last, "use_regex"));

	if (bytes && splits && json_array_size(steps) <= 1)
		v->splitter = BOLT_SPLIT_GPT2;
	else if (bytes && splits && is_type(first, "Digits") && is_set(first, "individual_digits"))
		v->splitter = BOLT_SPLIT_SMOLLM;
	else if (bytes && !splits &&
	         bolt_json_is(json_object_get(json_object_get(first, "pattern"), "Regex"),
	                      bolt_split_patterns[BOLT_SPLIT_TEKKEN]))
		v->splitter = BOLT_SPLIT_TEKKEN;
	else
		return bolt_fail(e, "it splits text in a way that is not supported");
	return 0;
}

static size_t id_of(const json_t *value)
{
	return json_is_integer(value) ? MIN((size_t)json_integer_value(value), (size_t)BOLT_MAX_VOCAB) : BOLT_MAX_VOCAB;
}

static size_t count_ids(json_t *ordinary, const json_t *added)
{
	size_t count = 0, i;
	const char *spelling;
	json_t *item;

	json_object_foreach(ordinary, spelling, item)
		count = MAX(count, id_of(item) + 1);
	json_array_foreach(added, i, item)
		count = MAX(count, id_of(json_object_get(item, "id")) + 1);
	return count;
}

static int read_tokens(struct bolt_vocab *v, json_t *ordinary, const json_t *added, struct bolt_error *e)
{
	const char *spelling;
	json_t *item;
	size_t i;

	json_array_foreach(added, i, item) {
		if (is_set(item, "lstrip") || is_set(item, "rstrip") || is_set(item, "single_word"))
			return bolt_fail(e, "added tokens that strip or need word boundaries are not supported");
		if (bolt_vocab_set_token(v, id_of(json_object_get(item, "id")),
		                         bolt_json_str(json_object_get(item, "content")), true, e) < 0)
			return -1;
	}
	json_object_foreach(ordinary, spelling, item)
		if (v->tokens[id_of(item)].kind == BOLT_ORDINARY &&
		    bolt_vocab_set_token(v, id_of(item), bolt_str(spelling), false, e) < 0)
			return -1;
	return 0;
}

static int read_merge(struct bolt_vocab *v, const json_t *merge, struct bolt_error *e)
{
	if (json_is_string(merge))
		return bolt_vocab_add_merge_line(v, bolt_json_str(merge), e);
	return bolt_vocab_add_merge(v, bolt_json_str(json_array_get(merge, 0)), bolt_json_str(json_array_get(merge, 1)),
	                            e);
}

static int read_tokenizer(struct bolt_vocab *v, const json_t *root, struct bolt_error *e)
{
	json_t *model = json_object_get(root, "model"), *ordinary = json_object_get(model, "vocab"), *merge;
	const json_t *added = json_object_get(root, "added_tokens"), *merges = json_object_get(model, "merges");
	size_t i;

	if (!json_is_object(ordinary) || !json_is_array(merges) || bolt_json_get(root, "normalizer") ||
	    is_set(model, "byte_fallback"))
		return bolt_fail(e, "not a byte-level BPE tokenizer without normalisation");
	v->whole_pieces = is_set(model, "ignore_merges");
	if (choose_splitter(v, json_object_get(root, "pre_tokenizer"), e) < 0 ||
	    bolt_vocab_start(v, count_ids(ordinary, added), json_array_size(merges), e) < 0 ||
	    read_tokens(v, ordinary, added, e) < 0)
		return -1;
	bolt_vocab_index(v);
	json_array_foreach(merges, i, merge)
		if (read_merge(v, merge, e) < 0)
			return -1;
	return 0;
}

/* One member of a file that need not exist, as a new reference. */
static int read_member(json_t **member, const char *path, const char *key, struct bolt_error *e)
{
	*member = NULL;
	if (!bolt_file_exists(path))
		return 0;
	json_t *root = bolt_json_load(path, e);
	if (!root)
		return -1;
	*member = json_incref(bolt_json_get(root, key));
	json_decref(root);
	return 0;
}

static int read_stops(struct bolt_vocab *v, const char *path, struct bolt_error *e)
{
	json_t *stops, *id;
	size_t i;

	if (read_member(&stops, path, "eos_token_id", e) < 0)
		return -1;
	bolt_vocab_add_stop(v, (double)id_of(stops));
	json_array_foreach(stops, i, id)
		bolt_vocab_add_stop(v, (double)id_of(id));
	json_decref(stops);
	return 0;
}

static int read_template(struct bolt_vocab *v, const char *folder, struct bolt_error *e)
{
	const char *path = BOLT_PATH(folder, "chat_template.jinja");
	json_t *source;

	if (bolt_file_exists(path))
		return bolt_file_read(&v->chat_template, path, e);
	if (read_member(&source, BOLT_PATH(folder, "tokenizer_config.json"), "chat_template", e) < 0)
		return -1;
	if (source) /* a list of named templates is one that we do not know */
		bolt_text_put(&v->chat_template, json_is_string(source) ? json_string_value(source) : "several");
	json_decref(source);
	return 0;
}

int bolt_vocab_read_json(struct bolt_vocab *v, const char *path, struct bolt_error *e)
{
	char copy[BOLT_PATH_MAX];
	json_t *root = bolt_json_load(path, e);

	if (!root)
		return -1;
	int status = read_tokenizer(v, root, e);
	json_decref(root);
	if (status < 0)
		return bolt_fail_in(e, "%s", path);
	snprintf(copy, sizeof copy, "%s", path);
	const char *folder = dirname(copy);
	if (read_stops(v, BOLT_PATH(folder, "generation_config.json"), e) < 0 ||
	    read_stops(v, BOLT_PATH(folder, "config.json"), e) < 0)
		return -1;
	return read_template(v, folder, e);
}
