/* The pieces of a grammar, and JSON itself. */
#include <stdlib.h>

#include "text/builder.h"

enum {
	MOST_NODES = 1 << 21,
	MOST_BLANKS = 24, /* in a row: a model that is denied its next word would otherwise write them for ever */
	MOST_DIGITS = 18, /* so that an integer fits 64 bits */
};

static uint32_t add(struct bolt_builder *b, struct bolt_node node)
{
	struct bolt_text *nodes = &b->grammar->nodes;

	if (b->status == 0 && nodes->size / sizeof node == MOST_NODES)
		b->status = bolt_fail(b->e, "the schema is too large");
	if (b->status == 0)
		bolt_text_add(nodes, &node, sizeof node);
	if (b->status == 0 && nodes->failed)
		b->status = bolt_fail_memory(b->e);
	return b->status == 0 ? (uint32_t)(nodes->size / sizeof node - 1) : BOLT_DEAD_END;
}

uint32_t bolt_build_range(struct bolt_builder *b, uint16_t low, uint16_t high, uint32_t next)
{
	return next == BOLT_DEAD_END ? next : add(b, (struct bolt_node){ BOLT_NODE_RANGE, low, high, next });
}

uint32_t bolt_build_either(struct bolt_builder *b, uint32_t one, uint32_t other)
{
	return !one || !other ? one + other
	                      : add(b, (struct bolt_node){ BOLT_NODE_EITHER, .next = one, .other = other });
}

uint32_t bolt_build_call(struct bolt_builder *b, uint32_t rule, uint32_t next)
{
	return !rule || !next ? BOLT_DEAD_END
	                      : add(b, (struct bolt_node){ BOLT_NODE_CALL, .next = next, .other = rule });
}

uint32_t bolt_build_text(struct bolt_builder *b, struct bolt_str text, uint32_t next)
{
	for (size_t i = text.size; i--;)
		next = bolt_build_range(b, (uint8_t)text.data[i], (uint8_t)text.data[i], next);
	return next;
}

/* Texts that start alike share that start, or each would take a path.  after[i] is what may follow i bytes of one. */
static uint32_t sorted_choice(struct bolt_builder *b, const struct bolt_str *texts, size_t count, uint32_t *after,
                              uint32_t next)
{
	for (const struct bolt_str *text = texts; text < texts + count; text++) {
		const size_t shared = text + 1 < texts + count ? bolt_str_common(text[0], text[1]) : 0;
		after[text->size] = next;
		for (size_t i = text->size; i-- > shared; after[i + 1] = BOLT_DEAD_END) {
			const uint8_t byte = (uint8_t)text->data[i];
			after[i] = bolt_build_either(b, after[i], bolt_build_range(b, byte, byte, after[i + 1]));
		}
	}
	return after[0];
}

uint32_t bolt_build_choice(struct bolt_builder *b, const json_t *texts, uint32_t next)
{
	struct bolt_str *sorted = calloc(json_array_size(texts) + 1, sizeof *sorted);
	size_t count = 0, longest = 0;

	for (size_t i = 0; sorted && i < json_array_size(texts); i++) {
		if (json_is_string(json_array_get(texts, i)))
			sorted[count++] = bolt_json_str(json_array_get(texts, i));
		longest = MAX(longest, json_string_length(json_array_get(texts, i)));
	}
	uint32_t *after = sorted ? calloc(longest + 1, sizeof *after) : NULL, first = BOLT_DEAD_END;
	if (after) {
		qsort(sorted, count, sizeof *sorted, bolt_str_compare);
		first = sorted_choice(b, sorted, count, after, next);
	} else {
		b->status = bolt_fail_memory(b->e);
	}
	free(sorted);
	free(after);
	return first;
}

uint32_t bolt_build_mark(struct bolt_builder *b, const char *text, uint32_t next)
{
	return bolt_build_text(b, bolt_str(text), bolt_build_call(b, b->blanks, next));
}

uint32_t bolt_build_later(struct bolt_builder *b)
{
	return add(b, (struct bolt_node){ BOLT_NODE_EITHER });
}

uint32_t bolt_build_join(struct bolt_builder *b, uint32_t later, uint32_t to)
{
	if (b->status == 0)
		((struct bolt_node *)b->grammar->nodes.data)[later].next = to;
	return later;
}

uint32_t bolt_build_repeat(struct bolt_builder *b, uint32_t rule, size_t least, size_t most, bool commas, uint32_t next)
{
	const bool endless = most == BOLT_ANY_COUNT;
	const uint32_t loop = endless ? bolt_build_later(b) : BOLT_DEAD_END;
	uint32_t item = loop; /* the one after that in hand */

	for (size_t count = endless ? MAX(least, 1) : most; count > 0 && b->status == 0; count--) {
		const uint32_t after = bolt_build_either(b, commas ? bolt_build_mark(b, ",", item) : item,
		                                         count >= least ? next : BOLT_DEAD_END);
		const bool loops = endless && item == loop;
		item = bolt_build_call(b, rule, commas ? bolt_build_mark(b, "", after) : after);
		if (loops)
			bolt_build_join(b, loop, item);
	}
	return bolt_build_either(b, item, least == 0 ? next : BOLT_DEAD_END);
}

uint32_t bolt_build_string(struct bolt_builder *b, size_t least, size_t most, uint32_t next)
{
	return bolt_build_range(
	        b, '"', '"',
	        bolt_build_repeat(b, b->character, least, most, false, bolt_build_range(b, '"', '"', next)));
}

uint32_t bolt_build_array(struct bolt_builder *b, uint32_t item_rule, size_t least, size_t most, uint32_t next)
{
	return bolt_build_mark(b, "[",
	                       bolt_build_repeat(b, item_rule, least, most, true, bolt_build_range(b, ']', ']', next)));
}

uint32_t bolt_build_map(struct bolt_builder *b, uint32_t value_rule, uint32_t next)
{
	const uint32_t member = bolt_build_string(b, 0, BOLT_ANY_COUNT, bolt_build_mark(b, ":", value_rule));

	return bolt_build_mark(
	        b, "{", bolt_build_repeat(b, member, 0, BOLT_ANY_COUNT, true, bolt_build_range(b, '}', '}', next)));
}

/* One byte of a set, given as the ends of its ranges. */
static uint32_t one_of(struct bolt_builder *b, const char *ends, uint32_t next)
{
	uint32_t any = BOLT_DEAD_END;

	for (; *ends; ends += 2)
		any = bolt_build_either(b, any, bolt_build_range(b, (uint8_t)ends[0], (uint8_t)ends[1], next));
	return any;
}

/* Only well-formed UTF-8, and only surrogates in pairs. */
static uint32_t character(struct bolt_builder *b)
{
#define HEX "09afAF"
#define TAIL "\x80\xbf"
	static const char *const forms[][12] = {
		{ " !#[]\x7f" },
		{ "\xc2\xdf", TAIL },
		{ "\xe0\xe0", "\xa0\xbf", TAIL },
		{ "\xe1\xec\xee\xef", TAIL, TAIL },
		{ "\xed\xed", "\x80\x9f", TAIL },
		{ "\xf0\xf0", "\x90\xbf", TAIL, TAIL },
		{ "\xf1\xf3", TAIL, TAIL, TAIL },
		{ "\xf4\xf4", "\x80\x8f", TAIL, TAIL },
		{ "\\\\", "\"\"\\\\//bbffnnrrtt" },
		{ "\\\\", "uu", "09acefACEF", HEX, HEX, HEX },
		{ "\\\\", "uu", "ddDD", "07", HEX, HEX },
		{ "\\\\", "uu", "ddDD", "89abAB", HEX, HEX, "\\\\", "uu", "ddDD", "cfCF", HEX, HEX },
	};
	uint32_t any = BOLT_DEAD_END;

	for (size_t f = 0; f < LEN(forms); f++) {
		uint32_t next = BOLT_RETURN;
		for (size_t i = LEN(forms[f]); i--;)
			next = forms[f][i] ? one_of(b, forms[f][i], next) : next;
		any = bolt_build_either(b, any, next);
	}
	return any;
}

static void build_numbers(struct bolt_builder *b)
{
	const uint32_t digit = one_of(b, "09", BOLT_RETURN),
	               power = bolt_build_repeat(b, digit, 1, 2, false, BOLT_RETURN);
	const uint32_t exponent = bolt_build_either(
	        b, BOLT_RETURN, one_of(b, "eeEE", bolt_build_either(b, power, one_of(b, "++--", power))));
	const uint32_t fraction = one_of(b, "..", bolt_build_repeat(b, digit, 1, MOST_DIGITS, false, exponent));
	const uint32_t size =
	        bolt_build_either(b, one_of(b, "00", BOLT_RETURN),
	                          one_of(b, "19", bolt_build_repeat(b, digit, 0, MOST_DIGITS - 1, false, BOLT_RETURN)));

	b->integer = bolt_build_either(b, size, one_of(b, "--", size));
	b->number = bolt_build_call(b, b->integer, bolt_build_either(b, exponent, fraction));
}

void bolt_builder_start(struct bolt_builder *b)
{
	static const char *const words[] = { "true", "false", "null" };

	add(b, (struct bolt_node){ BOLT_NODE_DEAD });
	add(b, (struct bolt_node){ BOLT_NODE_RETURN });
	b->blanks = bolt_build_repeat(b, one_of(b, "  \t\n", BOLT_RETURN), 0, MOST_BLANKS, false, BOLT_RETURN);
	b->character = character(b);
	build_numbers(b);
	b->value = bolt_build_later(b);

	uint32_t any = bolt_build_either(b, b->number, bolt_build_string(b, 0, BOLT_ANY_COUNT, BOLT_RETURN));
	any = bolt_build_either(b, any, bolt_build_array(b, b->value, 0, BOLT_ANY_COUNT, BOLT_RETURN));
	any = bolt_build_either(b, any, bolt_build_map(b, b->value, BOLT_RETURN));
	for (size_t i = 0; i < LEN(words); i++)
		any = bolt_build_either(b, any, bolt_build_text(b, bolt_str(words[i]), BOLT_RETURN));
	bolt_build_join(b, b->value, any);
}
