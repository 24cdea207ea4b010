/* JSON values as Python prints them, which is how the chat template shows them to the model. */
#pragma once

#include "format/json.h"

/* json.dumps(value, ensure_ascii=False) */
void bolt_python_json(struct bolt_text *out, const json_t *value);

/* str(value); nothing for NULL. */
void bolt_python_str(struct bolt_text *out, const json_t *value);
