/*
 * Writes the logits of decode-phase rows, which no executable exposes, for test_persistent.py.
 *
 * Each line of stdin is one sequence of token ids; all have the same length and share every pass.  The output is one
 * .npy array for each pass, with the rows of all sequences, and with -D a last array of the drafter's logits.  Passes
 * alternate between committed and provisional rows.  With a drafter all are provisional, its proposal replaces all ids
 * of a pass but the first, and half of the rows are accepted.
 */
#include <err.h>
#include <stdlib.h>
#include <unistd.h>

#include "engine/engine.h"
#include "format/streams.h"
#include "kernels/cuda/program.h"

enum { MAX_SEQUENCE_COUNT = 16 };

static struct bolt_engine *engine;
static struct bolt_error error;
static struct bolt_sequence sequences[MAX_SEQUENCE_COUNT];
static struct bolt_ids token_ids[MAX_SEQUENCE_COUNT];
static uint32_t sequence_count;
static const struct bolt_sampling sampling = { .temperature = 1, .top_p = 0.95f, .seed = 5 };

static void check_status(int status)
{
	if (status < 0)
		errx(1, "%s", error.text);
}

static void read_sequences(void)
{
	char *line = nullptr;
	size_t capacity = 0;

	for (; getline(&line, &capacity, stdin) > 0; sequence_count++) {
		if (sequence_count == MAX_SEQUENCE_COUNT)
			errx(1, "more than %d sequences", MAX_SEQUENCE_COUNT);
		check_status(bolt_tokens_parse(&token_ids[sequence_count],
		                               (struct bolt_str){ line, strcspn(line, "\n") }, INT32_MAX, &error));
		if (token_ids[sequence_count].count != token_ids->count)
			errx(1, "sequence %u differs in length from sequence 0", sequence_count);
	}
	free(line);
}

static void write_logits(uint32_t row_count)
{
	const size_t vocab_size = engine->plan.limits.vocab;
	float *logits = bolt_alloc(vocab_size, sizeof *logits, &error);

	check_status(logits ? 0 : -1);
	bolt_logits_begin(stdout, row_count, vocab_size);
	for (uint32_t row = 0; row < row_count; row++) {
		check_status(bolt_engine_read_logits(engine, logits, row, &error));
		fwrite(logits, sizeof *logits, vocab_size, stdout);
	}
	free(logits);
}

static void run_prefill(uint32_t token_count)
{
	for (uint32_t i = 0; i < sequence_count; i++) {
		if (!bolt_sequence_reserve(&engine->pool, &sequences[i], token_ids->count))
			errx(1, "insufficient memory for sequence %u", i);
		if (token_count == 0)
			continue;
		bolt_engine_add(engine, &sequences[i], token_ids[i].data, token_count, BOLT_PROMPT, 0);
		check_status(bolt_engine_run(engine, nullptr, &error));
	}
}

static void add_rows(struct bolt_sequence *s, int32_t *ids, uint32_t row_count, enum bolt_role role)
{
	const uint32_t position = (uint32_t)s->tokens.count;

	if (engine->drafting) {
		const uint32_t first_proposal = bolt_drafting_ask(engine->drafting, s, ids[0], &sampling);
		for (uint32_t i = 1; i < MIN(row_count, BOLT_BLOCK_ROWS); i++)
			ids[i] = BOLT_INDIRECT(first_proposal + i - 1);
	}
	const uint32_t first_row = bolt_engine_add(engine, s, ids, row_count, role, row_count);
	for (uint32_t i = 0; i < row_count; i++)
		engine->draws[engine->draw_count++] =
		        (struct bolt_draw){ .row = first_row + i, .position = position + i + 1, .sampling = sampling };
}

static void run_decode_pass(size_t offset, uint32_t row_count, enum bolt_role role)
{
	for (uint32_t i = 0; i < sequence_count; i++)
		add_rows(&sequences[i], token_ids[i].data + offset, row_count, role);
	bolt_engine_submit(engine);
	check_status(bolt_engine_wait(engine, &error));
	for (uint32_t i = 0; role == BOLT_DRAFT && i < sequence_count; i++)
		bolt_sequence_keep(&sequences[i], engine->drafting ? howmany(row_count, 2) : row_count);
	write_logits(sequence_count * row_count);
}

static void run_drafter_pass(void)
{
	for (uint32_t i = 0; i < sequence_count; i++)
		bolt_drafting_ask(engine->drafting, &sequences[i], *token_ids[i].data, &sampling);
	check_status(bolt_engine_run(engine, nullptr, &error));
	write_logits(sequence_count * BOLT_SLOTS);
}

/* Writes the tasks of the last compiled program, one JSON object a line. */
static void write_program(const char *path)
{
#define KIND_NAME(name, ...) [TASK_##name] = #name,
	static const char *const kind_names[UINT8_MAX + 1] = {
		[TASK_PREPARE] = "prepare",     [TASK_MATMUL] = "matmul",
		[TASK_EXPERTS] = "experts",     [TASK_SCAN] = "scan",
		[TASK_ATTENTION] = "attention", [TASK_SAVE_SCAN_INPUTS] = "save_scan_inputs",
		CUDA_SHARED_KERNELS(KIND_NAME)
	};
	const struct cuda_program *program = cuda_of(engine->device)->persistent.host_program;
	FILE *file = fopen(path, "we");

	if (!file)
		err(1, "%s", path);
	for (const struct cuda_task *t = program->tasks; t < program->tasks + program->task_count; t++) {
		const bool accumulates = t->kind == TASK_MATMUL && t->matmul.job.add;
		fprintf(file,
		        "{\"kind\": \"%s\", \"counter_offset\": %td, \"dependency\": %u, \"early_dependency\": %u, "
		        "\"first_block\": %u, \"block_count\": %u, \"accumulates_into\": %zu}\n",
		        kind_names[t->kind] ? kind_names[t->kind] : "unknown", (t - program->tasks) * COUNTER_STRIDE,
		        t->dependency, t->early_dependency, t->first_block, t->block_count,
		        accumulates ? (size_t)t->matmul.job.y.data : 0);
	}
	if (fclose(file) != 0)
		err(1, "%s", path);
}

int main(int argc, char **argv)
{
	struct bolt_engine_options options = { .device = BOLT_DEVICE_CUDA, .plan.threads = 1 };
	uint32_t prefill_count = 0, pass_row_count = 1;
	const char *program_path = nullptr;
	bool writes_drafter_logits = false;

	for (int option; (option = getopt(argc, argv, "8Dd:m:p:r:t:")) != -1;) {
		switch (option) {
		case '8':
			options.eight_bit_cache = true;
			break;
		case 'D':
			writes_drafter_logits = true;
			break;
		case 'd':
			options.draft = optarg;
			break;
		case 'm':
			options.model = optarg;
			break;
		case 'p':
			prefill_count = (uint32_t)strtoul(optarg, nullptr, 10);
			break;
		case 'r':
			pass_row_count = (uint32_t)strtoul(optarg, nullptr, 10);
			break;
		case 't':
			program_path = optarg;
			break;
		default:
			errx(2,
			     "usage: -m MODEL [-d DRAFTER [-D]] [-8] [-p PREFILL_TOKENS] [-r PASS_ROWS] [-t TASK_FILE]");
		}
	}
	read_sequences();
	options.plan.context = (uint32_t)token_ids->count + BOLT_BLOCK_ROWS;
	options.plan.sequences = sequence_count;
	options.plan.chunk = MAX(prefill_count, 1u);
	options.plan.draft_rows = pass_row_count;
	engine = bolt_engine_open(&options, &error);
	check_status(engine ? bolt_engine_load(engine, &error) : -1);

	run_prefill(prefill_count);
	for (size_t offset = prefill_count, pass_index = 0; offset < token_ids->count; offset += pass_row_count)
		run_decode_pass(offset, (uint32_t)MIN(pass_row_count, token_ids->count - offset),
		                engine->drafting || pass_index++ % 2 ? BOLT_DRAFT : BOLT_REPLY);
	if (program_path)
		write_program(program_path);
	if (writes_drafter_logits)
		run_drafter_pass();
	return fflush(stdout) != 0;
}
