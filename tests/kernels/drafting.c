/* Compares the drafter's operations on two sequences with those of the scalar CPU kernels. */
#include "kernels/drafting.h"
#include "tests/kernels/rig.h"

enum {
	SPAN_COUNT = 2,
	SLOT_COUNT = SPAN_COUNT * BOLT_SLOTS,
	NODE_COUNT = SPAN_COUNT * BOLT_NODES,
	BLOCK_ROW_COUNT = SPAN_COUNT * BOLT_BLOCK_ROWS,
};

struct drafter_config {
	uint32_t hidden_size, lattice_width, head_count, vocab_size;
};

/* Those from CANDIDATE_IDS on hold int32 elements. */
enum output_id { BLENDED, RESIDUAL, RECALLED, FEATURES, HIDDEN, ATTENDED, PAIRED, CANDIDATE_IDS, PATH, OUTPUT_COUNT };

struct drafter_case {
	struct rig *rig;
	struct drafter_config config;
	struct mirror outputs[OUTPUT_COUNT];
	struct bolt_span spans[SPAN_COUNT];
	struct bolt_batch batch;
};

static struct bolt_rows make_input(const struct drafter_case *c, size_t row_count, size_t width)
{
	return rig_rows(c->rig, row_count, width, -1, 1).device;
}

static struct bolt_rows make_output(struct drafter_case *c, enum output_id id, size_t row_count, size_t width)
{
	c->outputs[id] = rig_rows(c->rig, row_count, width, -1, 1);
	return c->outputs[id].device;
}

static void begin_pass(struct drafter_case *c, uint32_t span_row_count, uint32_t position, struct bolt_buffer *pool)
{
	static const uint32_t pages[1];

	for (uint32_t i = 0; i < SPAN_COUNT; i++)
		c->spans[i] = (struct bolt_span){
			.first = i * span_row_count,
			.rows = span_row_count,
			.position = position + i,
			.role = BOLT_DRAFT,
			.state = sizeof(float) * i * BOLT_TRAIL_ROWS * c->config.lattice_width,
			.pages = pages,
			.temperature = 0.2f * (float)i,
			.seed = 3,
		};
	c->batch = (struct bolt_batch){ SPAN_COUNT * span_row_count, SPAN_COUNT, .spans = c->spans, .pool = pool };
	c->rig->ops->begin(c->rig->device, &c->batch);
}

static void run_block_operations(struct drafter_case *c)
{
	const struct rig *rig = c->rig;
	const uint32_t hidden_size = c->config.hidden_size, width = c->config.lattice_width;
	const struct bolt_rows x = make_input(c, BLOCK_ROW_COUNT, hidden_size), base = make_input(c, 2, hidden_size);
	const struct bolt_rows mix = make_input(c, BLOCK_ROW_COUNT, 2 * hidden_size / BOLT_BLEND_GROUP);
	const struct bolt_input normed = { x, .gain = make_input(c, 1, hidden_size).buffer, 1, 1e-6f };
	const struct bolt_blend blends[] = {
		{ normed, base, mix, make_output(c, BLENDED, BLOCK_ROW_COUNT, hidden_size), hidden_size },
		{ { x }, base, mix, make_output(c, RESIDUAL, BLOCK_ROW_COUNT, hidden_size), hidden_size, true },
	};
	const struct bolt_trail store = { make_input(c, BLOCK_ROW_COUNT, width), width };
	const struct bolt_trail recall = { make_output(c, RECALLED, BLOCK_ROW_COUNT, width), width, .recall = true };
	struct bolt_buffer *pool = make_input(c, (size_t)SPAN_COUNT * BOLT_TRAIL_ROWS, width).buffer;

	begin_pass(c, BOLT_BLOCK_ROWS, 3, pool);
	for (size_t i = 0; i < LEN(blends); i++)
		rig->ops->blend(rig->device, &blends[i]);
	rig->ops->trail(rig->device, &store);
	rig_end(c->rig);
	begin_pass(c, BOLT_BLOCK_ROWS, 7, pool);
	rig->ops->trail(rig->device, &recall);
	rig_end(c->rig);
}

/* Rows with ties, a constant, large neighbors, large first and last logits, and one finite logit for each rank. */
static struct bolt_rows make_slot_logits(const struct drafter_case *c)
{
	const uint32_t vocab_size = c->config.vocab_size;
	const struct mirror logits = rig_rows(c->rig, SLOT_COUNT, vocab_size, -8, 8);

	for (uint32_t token = 0; token < vocab_size; token++) {
		row_of(logits, 0)[token] = roundf(row_of(logits, 0)[token]);
		row_of(logits, 1)[token] = 2;
		row_of(logits, 2)[token] += token / 16 == 5 ? 20 : 0;
		row_of(logits, 3)[token] += token < 4 || token + 4 >= vocab_size ? 20 : 0;
		row_of(logits, 4)[token] = token % 32 == 31 && token < 256 ? (float)token / 32 : -INFINITY;
	}
	rig_upload(c->rig, logits);
	return logits.device;
}

static void run_lattice_operations(struct drafter_case *c)
{
	const uint32_t width = c->config.lattice_width, head_count = c->config.head_count;
	const struct bolt_rows block = make_input(c, BLOCK_ROW_COUNT, width), nodes = make_input(c, NODE_COUNT, width);
	const struct bolt_rows logits = make_slot_logits(c), qkv = make_input(c, NODE_COUNT, 3 * (size_t)width);
	const struct bolt_rows out_factors = make_input(c, NODE_COUNT, width);
	struct bolt_lattice op = { .width = width, .heads = head_count, .epsilon = 1e-5f, .scale = 8 };
	struct bolt_lattice ops[BOLT_WALK + 1];

	op.ids = make_output(c, CANDIDATE_IDS, 1, NODE_COUNT).buffer;
	for (size_t i = 0; i < LEN(op.vectors); i++)
		op.vectors[i] = make_input(c, 1, MAX(BOLT_RANKS * width, head_count * BOLT_NODES * BOLT_NODES)).buffer;
	for (size_t i = 0; i < LEN(ops); i++) {
		ops[i] = op;
		ops[i].step = (enum bolt_lattice_step)i;
		ops[i].from[1] = block;
	}
	ops[BOLT_NOMINATE].from[0] = logits;
	ops[BOLT_NOMINATE].to[0] = make_output(c, FEATURES, NODE_COUNT, BOLT_FEATURES);
	ops[BOLT_NOMINATE].to[1] = make_output(c, HIDDEN, NODE_COUNT, width);
	ops[BOLT_ATTEND_NODES].from[0] = qkv;
	ops[BOLT_ATTEND_NODES].to[0] = make_output(c, ATTENDED, NODE_COUNT, width);
	ops[BOLT_PAIR_NODES].from[0] = nodes;
	ops[BOLT_PAIR_NODES].to[0] = make_output(c, PAIRED, NODE_COUNT, 3 * (size_t)width);
	memcpy(ops[BOLT_WALK].from, (struct bolt_rows[]){ block, nodes, out_factors }, sizeof op.from);
	ops[BOLT_WALK].to[0] = make_output(c, PATH, 1, SLOT_COUNT);

	begin_pass(c, BOLT_NODES, 3, NULL);
	for (size_t i = 0; i < LEN(ops); i++)
		c->rig->ops->lattice(c->rig->device, &ops[i]);
	rig_end(c->rig);
}

/* The inputs depend only on `seed`. */
static void run_case(struct drafter_case *c, uint64_t seed)
{
	test_seed = seed;
	rig_open(c->rig, (struct bolt_limits){ .rows = NODE_COUNT,
	                                       .spans = SPAN_COUNT,
	                                       .pages = 2 * SPAN_COUNT,
	                                       .ins = c->config.hidden_size,
	                                       .vocab = c->config.vocab_size });
	run_block_operations(c);
	run_lattice_operations(c);
	for (size_t id = 0; id < OUTPUT_COUNT; id++)
		c->outputs[id] = rig_download(c->rig, c->outputs[id]);
}

static void compare_with_cpu(struct rig *rig, struct drafter_config config)
{
	struct rig cpu_rig = { &bolt_cpu_ops, "plain", "plain" };
	struct drafter_case expected = { &cpu_rig, config }, actual = { rig, config };
	const uint64_t seed = test_seed;

	run_case(&expected, seed);
	cpu_rig.ops->close(cpu_rig.device);
	run_case(&actual, seed);
	for (size_t id = 0; id < CANDIDATE_IDS; id++) {
		const struct mirror output = actual.outputs[id];
		for (size_t i = 0; i < output.rows * output.device.stride; i++)
			assert_near((double)output.host[i], expected.outputs[id].host[i], 1e-4,
			            "output %zu, element %zu", id, i);
	}
	for (size_t id = CANDIDATE_IDS; id < OUTPUT_COUNT; id++)
		assert_memory_equal(actual.outputs[id].host, expected.outputs[id].host,
		                    actual.outputs[id].width * sizeof(int32_t));
}

void check_drafter(struct rig *rig)
{
	compare_with_cpu(rig, (struct drafter_config){ 96, 48, 3, 1003 });
	compare_with_cpu(rig, (struct drafter_config){ 4128, 1056, 6, 4099 });
}

void check_wide_drafter(struct rig *rig)
{
	compare_with_cpu(rig, (struct drafter_config){ 4096, 1024, 8, 131072 });
}
