/* Gets a model, converts it, describes it or checks it. */
#include <err.h>
#include <signal.h>

#include "base/machine.h"
#include "base/options.h"
#include "base/threads.h"
#include "convert/convert.h"
#include "format/hub.h"
#include "model/standin.h"

static const char usage[] = "bolt-convert IN -o OUT [--recipe R] | --info IN | --verify IN | --pull NAME | "
                            "--stand-in [SIZE] -o OUT";

static struct {
	const char *pull, *output, *drafter, *vision, *recipe, *model;
	bool make_up, info, json, verify;
	uint32_t threads;
	struct bolt_standin standin;
} o = { .standin.seed = 1 };

static const struct bolt_option options[] = {
	{ 'o', "output", "FILE", "the GGUF to write", BOLT_STRING, &o.output },
	{ 0, "vision", "FILE", "also write the vision file, or without -o only that", BOLT_STRING, &o.vision },
	{ 'r', "recipe", "R", "quantise: a type, nvidia, or a YAML file", BOLT_STRING, &o.recipe },
	{ 'm', "model", "MODEL", "the model that IN drafts for, if it is a drafter", BOLT_STRING, &o.model },
	{ 't', "threads", "N", "threads to use (all)", BOLT_COUNT, &o.threads, 1, BOLT_MAX_THREADS },
	{ 0, "info", NULL, "list keys, tensors and bytes by type", BOLT_FLAG, &o.info },
	{ 0, "json", NULL, "the same, as JSON", BOLT_FLAG, &o.json },
	{ 0, "verify", NULL, "look for damage", BOLT_FLAG, &o.verify },
	{ 0, "pull", "NAME", "download bolt, OWNER/NAME or OWNER/NAME:FILE", BOLT_STRING, &o.pull },
	{ 0, "stand-in", NULL, "write a Bolt with random weights: tiny, slice or full", BOLT_FLAG, &o.make_up },
	{ 0, "drafter", "FILE", "also write a drafter for it, or without -o only that", BOLT_STRING, &o.drafter },
	{ 0, "layers", "N", "the stand-in's layers", BOLT_COUNT, &o.standin.layers, 1, BOLT_MAX_LAYERS },
	{ 0, "hidden", "N", "its width, a multiple of 256", BOLT_COUNT, &o.standin.hidden, 256, 32768 },
	{ 0, "experts", "N", "the most experts in a layer", BOLT_COUNT, &o.standin.experts, 1, 4096 },
	{ 0, "expert-width", "N", "the width of the widest", BOLT_COUNT, &o.standin.expert_width, 256, 32768 },
	{ 0, "vocab", "N", "tokens in its vocabulary", BOLT_COUNT, &o.standin.vocab, 1280, 1 << 20 },
	{ 0, "pinned", NULL, "send every token to the same experts", BOLT_FLAG, &o.standin.pinned },
	{ 0, "seed", "N", "the seed of its weights (1)", BOLT_U64, &o.standin.seed },
	{ 0 },
};

static atomic_bool stop;

static void on_signal(int number)
{
	(void)number;
	stop = true;
}

/* A write then fails, or a loop ends, and the half file is removed. */
static void catch_signals(void)
{
	signal(SIGINT, on_signal);
	signal(SIGTERM, on_signal);
	signal(SIGHUP, on_signal);
	signal(SIGXFSZ, SIG_IGN);
	signal(SIGPIPE, SIG_IGN);
}

static int pull(struct bolt_error *e)
{
	char path[BOLT_PATH_MAX];

	if (bolt_pull(o.pull, e) < 0 || bolt_locate_model(path, o.pull, e) < 0)
		return -1;
	puts(path);
	return 0;
}

static int stand_in(struct bolt_error *e)
{
	catch_signals();
	if ((o.output && bolt_standin_write(&o.standin, o.output, &stop, e) < 0) ||
	    (o.drafter && bolt_standin_write_drafter(&o.standin, o.drafter, &stop, e) < 0))
		return -1;
	return o.vision ? bolt_standin_write_vision(&o.standin, o.vision, &stop, e) : 0;
}

static void advise(const struct bolt_source *s)
{
	for (const struct bolt_item *item = s->items; item < s->items + s->count; item++) {
		if (item->type == BOLT_IQ2_XXS && item->matrices->type != item->type) {
			warnx("2-bit weights that are rounded here do not equal NVIDIA's, which were distilled, and answer worse");
			break;
		}
	}
	if (s->model && !o.vision && bolt_has_vision(s->store))
		warnx("the vision encoder was left out; --vision writes it");
}

static int convert(const struct bolt_store *store, struct bolt_error *e)
{
	const char *paths[] = { o.output, o.vision };
	const bool drafter = bolt_is_drafter(store);
	struct bolt_store *model = drafter ? bolt_open_named(o.model, e) : NULL;
	const struct bolt_conversion c = { model, o.threads ? o.threads : bolt_machine_threads(), &stop, stdout };
	struct bolt_source sources[2] = { 0 };
	int status = drafter && !model ? bolt_fail_in(e, "a drafter takes its model's tokenizer") : 0;

	for (size_t i = 0; i < LEN(paths) && status == 0; i++)
		if (paths[i] &&
		    (bolt_store_has_file(store, paths[i]) || (model && bolt_store_has_file(model, paths[i]))))
			status = bolt_fail(e, "%s: the output would replace an input", paths[i]);
		else if (paths[i])
			status = bolt_source_open(&sources[i], store, i, e);
	if (status == 0 && o.recipe)
		status = bolt_recipe_apply(o.recipe, &sources[!o.output], e);
	catch_signals();
	for (size_t i = 0; i < LEN(paths); i++) {
		if (status == 0 && paths[i] && (status = bolt_convert(&sources[i], paths[i], &c, e)) == 0)
			advise(&sources[i]);
		bolt_source_close(&sources[i]);
	}
	bolt_store_close(model);
	return status;
}

static int read_input(const char *name, struct bolt_error *e)
{
	struct bolt_store *store = bolt_open_named(name, e);
	const int status = !store     ? -1
	                   : o.verify ? bolt_verify(stdout, store, e)
	                   : o.info   ? bolt_print_info(stdout, store, o.json, e)
	                              : convert(store, e);

	bolt_store_close(store);
	return status;
}

static bool same(const char *a, const char *b)
{
	return a && b && strcmp(a, b) == 0;
}

int main(int argc, char **argv)
{
	struct bolt_error e;
	const int first = bolt_options_parse(argc, argv, usage, options, &e), operands = argc - first;

	if (first < 0)
		errx(2, "%s", e.text);
	if (first == 0)
		return 0;
	o.info |= o.json;
	const bool writes = o.output || o.drafter || o.vision, converts = writes && !o.make_up;
	if (!!o.pull + o.info + o.verify + writes != 1 || (o.make_up && !writes) || operands > !o.pull ||
	    (converts ? !operands || o.drafter : o.recipe != NULL))
		errx(2, "usage: %s", usage);
	if (same(o.output, o.drafter) || same(o.output, o.vision) || same(o.drafter, o.vision))
		errx(2, "the model, its drafter and its vision encoder need a file each");
	if (o.make_up && bolt_standin_preset(&o.standin, operands ? argv[first] : "full", &e) < 0)
		errx(2, "%s", e.text);
	if ((o.pull      ? pull(&e)
	     : o.make_up ? stand_in(&e)
	                 : read_input(operands ? argv[first] : o.model, &e)) < 0 ||
	    bolt_flush(stdout, "standard output", &e) < 0)
		errx(1, "%s", e.text);
	return 0;
}
