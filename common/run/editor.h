/* Reads messages from the terminal through libedit: editing, history, and several lines as one message. */
#pragma once

#include <histedit.h>

#include "base/list.h"

struct bolt_editor {
	EditLine *line;
	History *history;
	FILE *out;
	struct bolt_text history_path;
};

enum bolt_typed { BOLT_TYPED_TEXT, BOLT_TYPED_CANCEL, BOLT_TYPED_END };

int bolt_editor_open(struct bolt_editor *editor, FILE *out, struct bolt_error *e);
void bolt_editor_close(struct bolt_editor *editor);

/* The text, without blanks at its end, lasts until the next call. */
enum bolt_typed bolt_editor_read(struct bolt_editor *editor, struct bolt_str *text);
