#include "run/editor.h"

#include <errno.h>
#include <locale.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <wchar.h>

#include "base/config.h"
#include "format/file.h"
#include "text/utf8.h"

enum { HISTORY_SIZE = 1000 };

static char *prompt(EditLine *line)
{
	static char text[] = "> ";

	(void)line;
	return text;
}

static unsigned char insert_newline(EditLine *line, int key)
{
	(void)key;
	return el_insertstr(line, "\n") < 0 ? CC_ERROR : CC_REFRESH;
}

/* The terminal brackets a paste with ESC [ 200 ~ and ESC [ 201 ~.  Nothing between them is a key. */
static unsigned char take_paste(EditLine *line, int key)
{
	static const wchar_t end[] = L"\033[201~";
	const size_t size = LEN(end) - 1;
	wchar_t c[2] = { 0 };

	(void)key;
	for (size_t matched = 0; matched < size && el_wgetc(line, c) == 1;) {
		matched = c[0] == end[matched] ? matched + 1 : c[0] == end[0];
		if (c[0] == '\r')
			c[0] = '\n';
		el_winsertstr(line, c);
		if (matched == size)
			el_deletestr(line, (int)size);
	}
	return CC_REFRESH;
}

/* Where there are no brackets, a paste shows by the text that is already waiting behind its newline. */
static bool more_is_pasted(EditLine *line)
{
	wchar_t next[2] = { 0 };
	struct pollfd input = { STDIN_FILENO, POLLIN };

	if (poll(&input, 1, 0) != 1 || input.revents != POLLIN || el_wgetc(line, next) != 1 || !next[0])
		return false;
	el_wpush(line, next);
	return next[0] != '/' && (next[0] >= ' ' || wcschr(L"\t\r\n", next[0]));
}

static unsigned char enter(EditLine *line, int key)
{
	const LineInfoW *typed = el_wline(line);

	if (typed->cursor > typed->buffer && typed->cursor == typed->lastchar && typed->cursor[-1] == '\\') {
		el_deletestr(line, 1);
		return insert_newline(line, key);
	}
	if (typed->lastchar > typed->buffer && *typed->buffer != '/' && more_is_pasted(line))
		return insert_newline(line, key);
	/* Ending a line is libedit's own job, and it can only be asked by a key. */
	el_push(line, "\033[299~");
	return CC_NORM;
}

static void bind_keys(EditLine *line)
{
	el_set(line, EL_ADDFN, "bolt-paste", "Insert a bracketed paste", take_paste);
	el_set(line, EL_ADDFN, "bolt-enter", "Send the message, unless it goes on", enter);
	el_set(line, EL_ADDFN, "bolt-newline", "Start another line", insert_newline);
	el_set(line, EL_BIND, "\033[200~", "bolt-paste", NULL);
	el_set(line, EL_BIND, "\033[299~", "ed-newline", NULL);
	el_set(line, EL_BIND, "^M", "bolt-enter", NULL);
	el_set(line, EL_BIND, "^J", "bolt-enter", NULL);
	el_set(line, EL_BIND, "\033\n", "bolt-newline", NULL);
	el_set(line, EL_BIND, "\033\r", "bolt-newline", NULL);
	el_set(line, EL_BIND, "^I", "ed-insert", NULL);
	el_set(line, EL_BIND, "^R", "em-inc-search-prev", NULL);
	el_set(line, EL_BIND, "^W", "ed-delete-prev-word", NULL);
	el_set(line, EL_BIND, "\033[3~", "ed-delete-next-char", NULL);
	el_set(line, EL_BIND, "\033[1~", "ed-move-to-beg", NULL);
	el_set(line, EL_BIND, "\033[4~", "ed-move-to-end", NULL);
	el_set(line, EL_BIND, "\033[1;5D", "ed-prev-word", NULL);
	el_set(line, EL_BIND, "\033[1;5C", "em-next-word", NULL);
}

int bolt_editor_open(struct bolt_editor *editor, FILE *out, struct bolt_error *e)
{
	HistEvent event;

	setlocale(LC_CTYPE, "C.UTF-8"); /* in the C locale libedit would drop all but ASCII */
	*editor = (struct bolt_editor){ el_init("bolt", stdin, out, stderr), history_init(), out };
	bolt_user_folder(&editor->history_path, "XDG_STATE_HOME", ".local/state");
	bolt_text_put(&editor->history_path, "/bolt/history");
	if (!editor->line || !editor->history || editor->history_path.failed)
		return bolt_fail_memory(e);
	history(editor->history, &event, H_SETSIZE, HISTORY_SIZE);
	history(editor->history, &event, H_SETUNIQUE, 1);
	history(editor->history, &event, H_LOAD, editor->history_path.data);
	el_set(editor->line, EL_EDITOR, "emacs");
	el_set(editor->line, EL_PROMPT, prompt);
	el_set(editor->line, EL_HIST, history, editor->history);
	el_set(editor->line, EL_SIGNAL, 1);
	bind_keys(editor->line);
	el_source(editor->line, NULL);
	return 0;
}

void bolt_editor_close(struct bolt_editor *editor)
{
	if (editor->line)
		el_end(editor->line);
	if (editor->history)
		history_end(editor->history);
	bolt_text_free(&editor->history_path);
}

/* A chat goes on without its history if that cannot be written. */
static void remember(struct bolt_editor *editor, struct bolt_str text)
{
	char *entry = strndup(text.data, text.size);
	HistEvent event;

	if (entry && history(editor->history, &event, H_ENTER, entry) >= 0 &&
	    bolt_make_parents(editor->history_path.data, 0700, &(struct bolt_error){ 0 }) == 0)
		history(editor->history, &event, H_SAVE, editor->history_path.data);
	free(entry);
}

static void bracket_pastes(const struct bolt_editor *editor, bool on)
{
	const char *terminal = getenv("TERM");

	if (terminal && strcmp(terminal, "dumb") != 0)
		fputs(on ? "\033[?2004h" : "\033[?2004l", editor->out);
	fflush(editor->out);
}

enum bolt_typed bolt_editor_read(struct bolt_editor *editor, struct bolt_str *text)
{
	int count;

	el_set(editor->line, EL_PREP_TERM, 1); /* before the prompt, or a quick Ctrl-D would be lost */
	bracket_pastes(editor, true);
	const char *line = el_gets(editor->line, &count);
	bool cancelled = !line && count < 0 && errno == EINTR;
	bracket_pastes(editor, false);
	if (!line) {
		putc('\n', editor->out);
		return cancelled ? BOLT_TYPED_CANCEL : BOLT_TYPED_END;
	}
	*text = bolt_trim_end(bolt_str(line));
	if (text->size)
		remember(editor, *text);
	return BOLT_TYPED_TEXT;
}
