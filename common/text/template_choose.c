/* Recognises a model's chat template by its source. */
#include <xxhash.h>

#include "text/template.h"

/* The XXH3 of the skeleton of NVIDIA's template for Bolt. */
#define BOLT_TEMPLATE_HASH 0xdf6284324b7ab4b4

/* The source without what editors and authors vary: layout, kinds of quotes, brackets and spellings of a newline. */
static void take_skeleton(struct bolt_text *out, struct bolt_str source)
{
	for (size_t i = 0; i < source.size; i++) {
		if (bolt_str_starts(bolt_str_from(source, source.data + i), "\\n"))
			i++;
		else if (!strchr(" \t\r\n'\"()[].+~-", source.data[i]))
			bolt_text_add(out, source.data + i, 1);
	}
}

/* The text of the system turn that SmolLM's variant puts in; no text if it has an escape that we would misread. */
static struct bolt_str default_system(struct bolt_str source)
{
	const char *start = bolt_str_find(source, "<|im_start|>system");

	if (!start)
		return bolt_str("");
	source = bolt_str_from(source, start + strlen("<|im_start|>system"));
	const char *end = bolt_str_skip(&source, "\n") || bolt_str_skip(&source, "\\n")
	                          ? bolt_str_find(source, "<|im_end|>")
	                          : NULL;
	if (!end || bolt_str_find(bolt_str_to(source, end), "\\"))
		return bolt_str("");
	return bolt_str_to(source, end);
}

static bool is_chatml(struct bolt_str skeleton, struct bolt_str system)
{
	bolt_str_skip(&skeleton, "{%ifnotadd_generation_promptisdefined%}{%setadd_generation_prompt=false%}{%endif%}");
	if (!bolt_str_skip(&skeleton, "{%formessageinmessages%}"))
		return false;
	if (system.size && bolt_str_skip(&skeleton, "{%ifloopfirstandmessages0role!=system%}{{<|im_start|>system")) {
		const char *end = bolt_str_find(skeleton, "<|im_end|>");
		skeleton = bolt_str_from(skeleton, end ? end : skeleton.data);
		bolt_str_skip(&skeleton, "<|im_end|>}}{%endif%}");
	}
	return bolt_str_is(skeleton, "{{<|im_start|>messagerolemessagecontent<|im_end|>}}{%endfor%}"
	                             "{%ifadd_generation_prompt%}{{<|im_start|>assistant}}{%endif%}");
}

static enum bolt_template_kind recognise(struct bolt_str source, struct bolt_str system)
{
	enum bolt_template_kind kind = BOLT_TEMPLATE_AUTO;
	struct bolt_text skeleton = { 0 };

	take_skeleton(&skeleton, source);
	if (XXH3_64bits(skeleton.data, skeleton.size) == BOLT_TEMPLATE_HASH)
		kind = BOLT_TEMPLATE_BOLT;
	else if (is_chatml(bolt_text_str(&skeleton), system))
		kind = BOLT_TEMPLATE_CHATML;
	bolt_text_free(&skeleton);
	return kind;
}

int bolt_template_choose(struct bolt_template *t, const struct bolt_vocab *v, enum bolt_template_kind wanted,
                         struct bolt_error *e)
{
	struct bolt_str source = bolt_skip_bom(bolt_text_str(&v->chat_template));
	bool thinks = v->think >= 0 && v->think_end >= 0;

	*t = (struct bolt_template){ wanted, bolt_str("") };
	if (bolt_vocab_find(v, bolt_str("<|im_start|>"), true) < 0 ||
	    bolt_vocab_find(v, bolt_str("<|im_end|>"), true) < 0)
		return bolt_fail(e,
		                 "this model has no chat template that Bolt knows: its tokenizer lacks ChatML's turns");
	if (wanted == BOLT_TEMPLATE_AUTO && source.size) {
		t->system = default_system(source);
		t->kind = recognise(source, t->system);
	} else if (wanted == BOLT_TEMPLATE_AUTO) {
		t->kind = thinks ? BOLT_TEMPLATE_BOLT : BOLT_TEMPLATE_CHATML;
	}
	if (t->kind == BOLT_TEMPLATE_AUTO)
		return bolt_fail(
		        e,
		        "this model's chat template is unknown; --template bolt or --template chatml uses one of those instead");
	if (t->kind == BOLT_TEMPLATE_BOLT && !thinks)
		return bolt_fail(e, "Bolt's chat template needs <think> and </think>, which this tokenizer lacks");
	return 0;
}
