#include "base/yaml.h"

#include <errno.h>
#include <stdlib.h>

static int load(yaml_document_t *document, FILE *f, struct bolt_error *e)
{
	yaml_parser_t parser;
	int status = 0;

	if (yaml_parser_initialize(&parser))
		yaml_parser_set_input_file(&parser, f);
	if (parser.error || !yaml_parser_load(&parser, document))
		status = bolt_fail(e, "line %zu: %s", parser.problem_mark.line + 1,
		                   parser.context && strstr(parser.context, "alias")
		                           ? "a word that starts with * needs quotes"
		                   : parser.problem ? parser.problem
		                                    : "out of memory");
	yaml_parser_delete(&parser);
	return status;
}

int bolt_yaml_read(const char *path, yaml_document_t **kept,
                   int (*visit)(void *context, const char *name, const yaml_node_t *value, struct bolt_error *e),
                   void *context, struct bolt_error *e)
{
	yaml_document_t *document = *kept = bolt_alloc(1, sizeof *document, e);
	FILE *f = document ? fopen(path, "re") : NULL;

	if (!f)
		return bolt_fail(e, "%s: %s", path, strerror(errno));
	const int status = load(document, f, e);
	fclose(f);
	if (status < 0)
		return bolt_fail_in(e, "%s", path);

	const yaml_node_t *root = yaml_document_get_root_node(document);
	if (!root)
		return 0;
	if (root->type != YAML_MAPPING_NODE)
		return bolt_fail(e, "%s: line %zu: expected 'name: value'", path, root->start_mark.line + 1);
	for (yaml_node_pair_t *pair = root->data.mapping.pairs.start; pair < root->data.mapping.pairs.top; pair++) {
		const yaml_node_t *key = yaml_document_get_node(document, pair->key);
		const char *name = bolt_yaml_word(key);
		if (visit(context, name ? name : "", yaml_document_get_node(document, pair->value), e) < 0)
			return bolt_fail_in(e, "%s: line %zu", path, key->start_mark.line + 1);
	}
	return 0;
}

void bolt_yaml_forget(yaml_document_t *kept)
{
	if (kept)
		yaml_document_delete(kept);
	free(kept);
}
