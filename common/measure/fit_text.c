/* bolt-fit's record, for people. */
#include "measure/fit.h"
#include "measure/report.h"

static double number(const json_t *object, const char *key)
{
	return json_number_value(json_object_get(object, key));
}

static const char *string(const json_t *object, const char *key)
{
	return bolt_json_str(json_object_get(object, key)).data;
}

static void print_parts(FILE *stream, const json_t *record, bool card)
{
	const char *name;
	json_t *bytes;

	fprintf(stream, "Use:  %s\n\n", string(record, "options"));
	json_object_foreach(json_object_get(record, "parts"), name, bytes) {
		if (json_integer_value(bytes) == 0)
			continue;
		fprintf(stream, "  %6.2f GiB  ", GIB(json_integer_value(bytes)));
		for (const char *at = name; *at; at++)
			putc(*at == '_' ? ' ' : *at, stream);
		putc('\n', stream);
	}
	fprintf(stream, "  %6.2f GiB  in all\n\n", GIB(number(record, "total_bytes")));
	if (number(record, "absent_expert_bytes") > 0)
		fprintf(stream, "%.2f GiB more of experts %s, which is slower; a longer context leaves more there.\n\n",
		        GIB(number(record, "absent_expert_bytes")),
		        card ? "stay in system memory" : "are read from disk");
}

static void print_context(FILE *stream, const json_t *choice, const char *key)
{
	if (number(choice, key) > 0)
		fprintf(stream, " %12.0f", number(choice, key));
	else
		fprintf(stream, " %12s", "-");
}

static void print_choices(FILE *stream, const json_t *record, bool card)
{
	json_t *c;
	size_t i;

	fprintf(stream, "%20s %12s %12s%s  Experts %s\n", "", "Largest", "For each,",
	        number(record, "vision_bytes") > 0 ? "  Vision  " : "", card ? "in" : "on");
	fprintf(stream, "%-20s %12s %12s%s  %s\n", "Cache  Drafter Slots", "context", "all at once",
	        number(record, "vision_bytes") > 0 ? "  encoder " : "", card ? "system memory" : "disk");
	json_array_foreach(json_object_get(record, "choices"), i, c) {
		fprintf(stream, "%5.0f  %-7s %5.0f", number(c, "cache"),
		        json_is_true(json_object_get(c, "drafter")) ? "yes" : "no", number(c, "slots"));
		print_context(stream, c, "context");
		print_context(stream, c, "context_of_each");
		if (json_object_get(c, "vision"))
			fprintf(stream, "  %s", json_string_value(json_object_get(c, "vision")));
		fprintf(stream, number(c, "absent_expert_bytes") > 0 ? "  %.2f GiB\n" : "  none\n",
		        GIB(number(c, "absent_expert_bytes")));
	}
}

void bolt_fit_print(FILE *stream, const json_t *record)
{
	const bool card = strcmp(string(record, "device"), "cpu") != 0;
	const double bytes = number(record, "token_bytes");

	bolt_report_put(stream, string(record, "model"), BOLT_TABLE);
	fprintf(stream, "%s on %s with %.2f GiB\n\n",
	        json_is_true(json_object_get(record, "assumed")) ? ", as published," : "",
	        card ? string(record, "card") : "the CPU", GIB(number(record, "memory_bytes")));
	print_parts(stream, record, card);
	print_choices(stream, record, card);
	fprintf(stream, "\nA token moves %.3g GB.  Without drafts, and with every expert in place,\n", bytes / 1e9);
	if (json_object_get(record, "ceiling_tok_s"))
		fprintf(stream, "%.0f GB/s allow at most %.1f tokens a second.\n", number(record, "bandwidth_gb_s"),
		        number(record, "ceiling_tok_s"));
	else
		fprintf(stream, "each 100 GB/s allow at most %.1f tokens a second; see --bandwidth.\n", 1e11 / bytes);
}
