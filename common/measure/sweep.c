/* Tries contexts of doubling size, each in a new bolt-run. */
#include <dlfcn.h>
#include <stdlib.h>

#include "base/progress.h"
#include "engine/sampler.h"
#include "measure/child.h"
#include "measure/fit.h"
#include "measure/prompts.h"
#include "text/template.h"
#include "text/utf8.h"

enum { FIRST_CONTEXT = 4096 };

/* What nvidia-smi shows as used, on all cards together.  NAN without the driver's library. */
static double card_bytes(void)
{
	static void *library;
	double used = NAN;

	if (!library && (library = dlopen("libnvidia-ml.so.1", RTLD_NOW)))
		((int (*)(void))dlsym(library, "nvmlInit_v2"))();
	if (!library)
		return NAN;
	int (*find)(unsigned, void **) = dlsym(library, "nvmlDeviceGetHandleByIndex_v2");
	int (*ask)(void *, unsigned long long[3]) = dlsym(library, "nvmlDeviceGetMemoryInfo");
	unsigned long long memory[3]; /* total, free, used */
	void *card;
	for (unsigned i = 0; find(i, &card) == 0 && ask(card, memory) == 0; i++)
		used = fmax(used, 0) + (double)memory[2];
	return used;
}

static ssize_t count_tokens(void *engine, struct bolt_str message, struct bolt_error *e)
{
	const struct bolt_vocab *v = ((struct bolt_engine *)engine)->vocab;
	struct bolt_encoder *encoder = bolt_encoder_new(v, e);
	struct bolt_chat chat = { json_pack("[{ss ss%}]", "role", "user", "content", message.data, message.size),
		                  .generation_prompt = true };
	struct bolt_template template;
	struct bolt_ids ids = { 0 };
	const bool failed = !encoder || bolt_template_choose(&template, v, BOLT_TEMPLATE_AUTO, e) < 0 ||
	                    bolt_template_encode(&template, encoder, &chat, &ids, e) < 0;
	const size_t count = ids.count;

	bolt_ids_free(&ids);
	json_decref(chat.messages);
	bolt_encoder_free(encoder);
	return failed ? -1 : (ssize_t)count;
}

static int read_outcome(json_t *record, struct bolt_child *child, const struct bolt_haystack *h, struct bolt_error *e)
{
	static const char *const copied[] = { "prompt_tokens", "new_tokens", "prefill_tok_s", "model",
		                              "device",        "kernels",    "threads" };

	if (child->status != 0)
		return bolt_child_blame(child, e);
	const char *line = strstr(bolt_child_output(child, 2).data, "{\"");
	json_t *timing = line ? bolt_json_parse((struct bolt_str){ line, strcspn(line, "\n") }, e) : NULL;
	for (size_t i = 0; i < LEN(copied); i++)
		json_object_set(record, copied[i], json_object_get(timing, copied[i]));
	json_object_set(record, "answer_tok_s", json_object_get(timing, "decode_tok_s"));
	json_decref(timing);
	bolt_record_set(record, "found", bolt_haystack_score(h, bolt_child_output(child, 1)));
	return bolt_trim(bolt_child_output(child, 1)).size ? 0 : bolt_fail(e, "it gave no answer");
}

static int try_context(json_t *record, struct bolt_engine *engine, const struct bolt_option *options,
                       struct bolt_error *e)
{
	static const char *const words[] = { "--no-think", "--temp=0", "-n64", "--timing=-", NULL };
	const uint32_t context = engine->plan.context;
	const struct bolt_haystack h = { bolt_random_seed(), context - howmany(context, 20), 1, 50 };
	const bool card = engine->plan.own_memory;
	struct bolt_progress progress = { "waiting for the answer" };
	struct bolt_text message = { 0 };
	struct bolt_child child = { 0 };
	double before = card ? card_bytes() : NAN, peak = before;

	bolt_record_set(record, "predicted_mib", (double)bolt_fit_peak(engine, h.tokens + 64) / 0x1p20);
	bolt_record_set(record, "absent_expert_mib", (double)engine->plan.absent_bytes / 0x1p20);
	int status = bolt_haystack_make(&message, &h, count_tokens, engine, e);
	if (status == 0)
		status = bolt_child_start(&child, "bolt-run", options, words, bolt_text_str(&message), e);
	while (status == 0 && bolt_child_runs(&child)) {
		peak = card ? fmax(peak, card_bytes()) : peak;
		bolt_progress_update(&progress, 0, h.tokens);
	}
	bolt_progress_end(&progress);
	if (status == 0 && (status = read_outcome(record, &child, &h, e)) == 0)
		bolt_record_set(record, "peak_mib",
		                card ? (peak - before) / 0x1p20 : (double)child.usage.ru_maxrss / 1024);
	bolt_child_close(&child);
	bolt_text_free(&message);
	return status;
}

int bolt_fit_sweep(struct bolt_fit *f, const struct bolt_option *options, struct bolt_results *results,
                   struct bolt_error *e)
{
	const uint32_t most = f->setup.plan.context ? f->setup.plan.context : f->most_context;

	for (uint32_t context = MIN(most, FIRST_CONTEXT), more = true; more; context = MIN(2 * context, most)) {
		struct bolt_error why = { "" };
		f->setup.plan.context = context;
		struct bolt_engine *engine = bolt_fit_plan(f, f->setup, true, &why);
		json_t *record = json_pack("{ss si}", "test", "fit", "context", (int)context);
		f->setup.draft = *f->drafter ? f->drafter : f->setup.draft;
		more = engine && try_context(record, engine, options, &why) == 0;
		if (!more)
			json_object_set_new(record, "error", bolt_json_text(bolt_str(why.text)));
		bolt_engine_close(engine);
		if (bolt_results_add(results, record, e) < 0)
			return -1;
		more &= context < most;
	}
	return 0;
}
