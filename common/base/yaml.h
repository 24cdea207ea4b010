/* A YAML file that is one mapping. */
#pragma once

#include <yaml.h>

#include "base/base.h"

/* Calls visit() for each pair, and says where one failed.  Strings point into *kept, for bolt_yaml_forget(). */
int bolt_yaml_read(const char *path, yaml_document_t **kept,
                   int (*visit)(void *context, const char *name, const yaml_node_t *value, struct bolt_error *e),
                   void *context, struct bolt_error *e);
void bolt_yaml_forget(yaml_document_t *kept);

/* NULL for a list or a mapping. */
static inline const char *bolt_yaml_word(const yaml_node_t *node)
{
	return node->type == YAML_SCALAR_NODE ? (const char *)node->data.scalar.value : NULL;
}
