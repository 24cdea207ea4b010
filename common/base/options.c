#include "base/options.h"

#include <ctype.h>
#include <errno.h>
#include <getopt.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

enum { MAX_OPTIONS = 64, FIRST_LONG = 256, VERSION = FIRST_LONG + MAX_OPTIONS };

static void print_help(const char *usage, const struct bolt_option *table)
{
	printf("usage: %s\n\n", usage);
	for (const struct bolt_option *o = table; o->name; o++) {
		int width = o->letter ? printf("  -%c, ", o->letter) : printf("      ");
		width += printf("--%s %s", o->name, o->value ? o->value : "");
		if (width > 29)
			width = printf("\n") - 1;
		printf("%*s%s\n", 30 - width, "", o->help);
	}
	printf("\nThe manual page is %s(1).\n", program_invocation_short_name);
}

/* A count may end in K, for 1024.  Returns what follows it; NULL if it is not in range. */
static const char *take_number(const struct bolt_option *o, const char *word, double *value)
{
	const bool whole = o->kind != BOLT_REAL;
	char *end;

	*value = strtod(word, &end);
	const bool thousands = whole && end != word && toupper((unsigned char)*end) == 'K';
	*value *= thousands ? 1024 : 1;
	return end == word || !(*value >= o->min && *value <= o->max) || (whole && *value != floor(*value))
	               ? NULL
	               : end + thousands;
}

static int set_number(const struct bolt_option *o, const char *word, struct bolt_error *e)
{
	bool whole = o->kind == BOLT_COUNT;
	double value;
	const char *end = take_number(o, word, &value);

	if (!end || *end)
		return bolt_fail(e, "'%s' is not a %snumber from %.10g to %.10g", word, whole ? "whole " : "", o->min,
		                 o->max);
	if (whole)
		*(uint32_t *)o->target = (uint32_t)value;
	else
		*(float *)o->target = (float)value;
	return 0;
}

static int set_counts(const struct bolt_option *o, const char *word, struct bolt_error *e)
{
	struct bolt_counts *list = o->target;
	const char *at = word;

	list->count = 0;
	do {
		double next, last, step = 1;
		bool times = false;
		at = take_number(o, at + (at != word), &next);
		last = next;
		if (at && *at == '-' && (at = take_number(o, at + 1, &last)) && ((times = *at == '*') || *at == '+'))
			at = take_number(&(struct bolt_option){ .min = 1 + times, .max = o->max }, at + 1, &step);
		if (!at || last < next || (*at && *at != ','))
			return bolt_fail(e, "'%s' is not a list of whole numbers from %.10g to %.10g", word, o->min,
			                 o->max);
		while (next <= last) {
			if (list->count == LEN(list->item))
				return bolt_fail(e, "'%s' makes more than %zu numbers", word, LEN(list->item));
			list->item[list->count++] = (uint32_t)next;
			next = times ? next * step : next + step;
		}
	} while (*at);
	return 0;
}

static int set_u64(uint64_t *target, const char *word, struct bolt_error *e)
{
	char *end;

	errno = 0;
	*target = strtoull(word, &end, 10);
	if (!isdigit((unsigned char)*word) || *end || errno || *target > INT64_MAX)
		return bolt_fail(e, "'%s' is not a whole number from 0 to 2^63 - 1", word);
	return 0;
}

static int set_bytes(size_t *target, const char *word, struct bolt_error *e)
{
	static const char units[] = "KMGT";
	char *end;
	double value = strtod(word, &end);
	const char *unit = *end ? strchr(units, toupper((unsigned char)*end)) : NULL;

	if (unit) {
		value = ldexp(value, 10 * (int)(unit - units + 1));
		end++;
	}
	if (!(value >= 1 && value < 0x1p62) || (*end && strcasecmp(end, "B") != 0 && strcasecmp(end, "iB") != 0))
		return bolt_fail(e, "'%s' is not a size such as 512M or 24G", word);
	*target = (size_t)value;
	return 0;
}

static int set_choice(const struct bolt_option *o, const char *word, struct bolt_error *e)
{
	const char *choice = o->value;

	for (int index = 0; *choice; index++) {
		size_t size = strcspn(choice, "|");
		if (size == strlen(word) && strncasecmp(choice, word, size) == 0) {
			*(int *)o->target = index;
			return 0;
		}
		choice += size + (choice[size] == '|');
	}
	return bolt_fail(e, "'%s' is not one of %s", word, o->value);
}

static int add_string(struct bolt_strings *list, const char *word, struct bolt_error *e)
{
	if (!*word)
		return bolt_fail(e, "the text is empty");
	if (list->count == LEN(list->item))
		return bolt_fail(e, "given more than %zu times", LEN(list->item));
	list->item[list->count++] = word;
	return 0;
}

int bolt_option_set(const struct bolt_option *o, const char *word, struct bolt_error *e)
{
	switch (o->kind) {
	case BOLT_FLAG:
		*(bool *)o->target = true;
		return 0;
	case BOLT_STRING:
		*(const char **)o->target = word;
		return 0;
	case BOLT_STRINGS:
		return add_string(o->target, word, e);
	case BOLT_ORDERED:
		bolt_text_add(o->target, &(struct bolt_given){ o->name, word }, sizeof(struct bolt_given));
		return ((struct bolt_text *)o->target)->failed ? bolt_fail_memory(e) : 0;
	case BOLT_COUNTS:
		return set_counts(o, word, e);
	case BOLT_U64:
		return set_u64(o->target, word, e);
	case BOLT_BYTES:
		return set_bytes(o->target, word, e);
	case BOLT_CHOICE:
		return set_choice(o, word, e);
	default:
		return set_number(o, word, e);
	}
}

bool bolt_option_spell(const struct bolt_option *o, struct bolt_text *out)
{
	const struct bolt_counts *counts = o->target;
	const struct bolt_strings *strings = o->target;
	const char *choice = o->value;
	const size_t before = out->size;

	for (size_t i = 0; o->kind == BOLT_COUNTS && i < counts->count; i++)
		bolt_text_printf(out, "%s%u", i ? "," : "", counts->item[i]);
	for (size_t i = 0; o->kind == BOLT_STRINGS && i < strings->count; i++)
		bolt_text_printf(out, "%s%s", i ? "," : "", strings->item[i]);
	for (int i = 0; o->kind == BOLT_CHOICE && i < *(int *)o->target; i++)
		choice = strchr(choice, '|') + 1;
	if (choice != o->value)
		bolt_text_add(out, choice, strcspn(choice, "|"));
	else if (o->kind == BOLT_FLAG && *(bool *)o->target)
		bolt_text_put(out, "true");
	else if (o->kind == BOLT_STRING && *(const char **)o->target)
		bolt_text_put(out, *(const char **)o->target);
	else if (o->kind == BOLT_COUNT && *(uint32_t *)o->target)
		bolt_text_printf(out, "%u", *(uint32_t *)o->target);
	else if (o->kind == BOLT_REAL && *(float *)o->target != 0)
		bolt_text_printf(out, "%g", *(float *)o->target);
	else if ((o->kind == BOLT_U64 || o->kind == BOLT_BYTES) && *(uint64_t *)o->target)
		bolt_text_printf(out, "%ju", (uintmax_t) * (uint64_t *)o->target);
	return out->size > before;
}

int bolt_options_parse(int argc, char **argv, const char *usage, const struct bolt_option *table, struct bolt_error *e)
{
	struct option longs[MAX_OPTIONS + 3] = { { "help", no_argument, NULL, 'h' },
		                                 { "version", no_argument, NULL, VERSION } };
	char letters[2 * MAX_OPTIONS + 3] = ":h", *next = letters + 2;
	const struct bolt_option *by_code[VERSION] = { 0 };

	for (int i = 0; i < MAX_OPTIONS && table[i].name; i++) {
		const struct bolt_option *o = &table[i];
		int code = o->letter ? o->letter : FIRST_LONG + i;
		by_code[code] = o;
		longs[i + 2] = (struct option){ o->name, o->kind != BOLT_FLAG, NULL, code };
		if (o->letter)
			*next++ = o->letter;
		if (o->letter && o->kind != BOLT_FLAG)
			*next++ = ':';
	}
	optind = 0; /* it may be called again */
	for (int code; (code = getopt_long(argc, argv, letters, longs, NULL)) != -1;) {
		if (code == 'h') {
			print_help(usage, table);
			return 0;
		}
		if (code == VERSION) {
			printf("%s %s\n", program_invocation_short_name, BOLT_VERSION);
			return 0;
		}
		if (code == ':')
			return bolt_fail(e, "%s needs a value", argv[optind - 1]);
		if (code == '?' && optopt > 0 && optopt < FIRST_LONG && !by_code[optopt])
			return bolt_fail(e, "unknown option -%c; try --help", optopt);
		if (code == '?')
			return bolt_fail(e, "unknown option %s; try --help", argv[optind - 1]);
		if (bolt_option_set(by_code[code], optarg, e) < 0)
			return bolt_fail_in(e, "--%s", by_code[code]->name);
	}
	return optind;
}
