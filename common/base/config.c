#include "base/config.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/options.h"

static const char *home(void)
{
	const char *path = getenv("HOME");

	return path ? path : "";
}

void bolt_user_folder(struct bolt_text *path, const char *variable, const char *fallback)
{
	const char *set = getenv(variable);

	if (set && *set)
		bolt_text_put(path, set);
	else
		bolt_text_printf(path, "%s/%s", home(), fallback);
}

static int read_file(const char *path, struct bolt_text *model, struct bolt_error *e)
{
	const char *name = "";
	const struct bolt_option settings[] = { { 0, "model", .kind = BOLT_STRING, &name }, { 0 } };
	yaml_document_t *kept = NULL;
	const int status = access(path, F_OK) < 0 && errno == ENOENT ? 0 : bolt_options_read(path, settings, &kept, e);
	const bool tilde = strncmp(name, "~/", 2) == 0;

	bolt_text_printf(model, "%s%s", tilde ? home() : "", name + tilde);
	bolt_yaml_forget(kept);
	return status;
}

int bolt_default_model(struct bolt_text *name, struct bolt_error *e)
{
	const char *set = getenv("BOLT_MODEL");
	struct bolt_text path = { 0 };
	int status = 0;

	bolt_user_folder(&path, "XDG_CONFIG_HOME", ".config");
	bolt_text_put(&path, "/bolt/config.yaml");
	if (set && *set)
		bolt_text_put(name, set);
	else if (!path.failed)
		status = read_file(path.data, name, e);
	if (path.failed || name->failed)
		status = bolt_fail_memory(e);
	else if (status == 0 && name->size == 0)
		status = bolt_fail(e, "no model: name one with -m, in $BOLT_MODEL or in %s", path.data);
	bolt_text_free(&path);
	return status;
}
