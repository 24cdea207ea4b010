/* Times a device's operations, by standing between it and the model. */
#include "measure/micro.h"

static struct {
	struct bolt_engine *engine;
	struct bolt_ops ops;
	const struct bolt_batch *batch;
	json_t *labels; /* each operation's name, with its index in `timing` and `bytes` */
	struct bolt_pass_profile timing;
	double bytes[BOLT_MAX_PROFILE_LABELS], start;
} profile;

/* Labels the operation that follows, which has to move at least `bytes`. */
static void start_operation(const char *name, double bytes)
{
	const size_t label_count = json_object_size(profile.labels);

	if (!json_object_get(profile.labels, name))
		json_object_set_new(profile.labels, name,
		                    json_integer((json_int_t)MIN(label_count, LEN(profile.bytes) - 1)));
	profile.timing.label = (uint32_t)json_integer_value(json_object_get(profile.labels, name));
	profile.bytes[profile.timing.label] += bytes;
	profile.start = bolt_now();
}

/* Unless the GPU times the operation inside the pass, a read waits for it. */
static void end_operation(void)
{
	const struct bolt_engine *engine = profile.engine;

	if (!engine->device->profile) {
		engine->ops->read(engine->device, &(float){ 0 }, engine->forward.work, 0, sizeof(float),
		                  &(struct bolt_error){ "" });
		profile.timing.seconds[profile.timing.label] += bolt_now() - profile.start;
	}
	profile.timing.label = 0;
}

static void begin(struct bolt_device *device, const struct bolt_batch *batch)
{
	profile.batch = batch;
	profile.engine->ops->begin(device, batch);
}

static double get_matrix_bytes(const struct bolt_matrix *matrix)
{
	return (double)bolt_model_get_matrix_bytes(profile.engine->model, matrix);
}

/* By its name in a GGUF, without the layer and the ending. */
static void add_name(struct bolt_text *out, const struct bolt_matrix *matrix)
{
	const struct bolt_model *m = profile.engine->model;
	char name[BOLT_NAME_MAX];

	for (uint32_t l = 0; l <= m->shape.layer_count; l++) {
		for (enum bolt_part part = 0; part < BOLT_PART_COUNT; part++) {
			if (m->layers[l].parts[part].matrices != matrix)
				continue;
			bolt_gguf_name(name, &m->shape, part, l, NULL);
			*strrchr(name, '.') = '\0';
			bolt_text_printf(out, "%s%s", out->size ? "+" : "",
			                 strchr(name, '.') ? strrchr(name, '.') + 1 : name);
		}
	}
}

static void product(struct bolt_device *device, const struct bolt_input *input, const struct bolt_output *outputs,
                    size_t count)
{
	struct bolt_text name = { 0 };
	double bytes = 0;

	for (size_t i = 0; i < count; i++) {
		add_name(&name, outputs[i].matrix);
		bytes += get_matrix_bytes(outputs[i].matrix);
	}
	start_operation(name.size ? name.data : "the drafter's products", bytes);
	profile.engine->ops->product(device, input, outputs, count);
	end_operation();
	bolt_text_free(&name);
}

static void mamba(struct bolt_device *device, const struct bolt_mamba *op)
{
	start_operation("convolution and scan",
	                2.0 * profile.batch->span_count * (double)bolt_mamba_state_bytes(&op->shape));
	profile.engine->ops->mamba(device, op);
	end_operation();
}

static void attention(struct bolt_device *device, const struct bolt_attention *op)
{
	const bool is_eight_bit = profile.engine->plan.limits.eight_bit_cache && !op->ring;
	double key_count = 0;

	for (const struct bolt_span *s = profile.batch->spans;
	     op->heads && s < profile.batch->spans + profile.batch->span_count; s++)
		key_count += MIN(s->position + s->rows, op->window ? op->window : UINT32_MAX);
	start_operation("attention", key_count / BOLT_PAGE_TOKENS *
	                                     (double)bolt_attention_page_bytes(op->kv_heads, op->width, is_eight_bit));
	profile.engine->ops->attention(device, op);
	end_operation();
}

static void experts(struct bolt_device *device, const struct bolt_experts *op)
{
	start_operation("routed experts", bolt_get_expected_expert_count(op->count, op->top, profile.batch->rows) *
	                                          (get_matrix_bytes(op->up) + get_matrix_bytes(op->down)));
	profile.engine->ops->experts(device, op);
	end_operation();
}

void bolt_profile_start(struct bolt_engine *engine, bool has_prompt_rows)
{
	profile = (typeof(profile)){ .engine = engine, .ops = *engine->ops, .labels = json_object() };
	profile.ops.begin = begin;
	profile.ops.product = product;
	profile.ops.mamba = mamba;
	profile.ops.attention = attention;
	profile.ops.experts = experts;
	if (!has_prompt_rows && bolt_engine_can_submit(engine))
		engine->device->profile = &profile.timing;
	engine->device->ops = &profile.ops;
	start_operation("other operations", 0);
}

void bolt_profile_end(json_t *record, size_t pass_count, double bytes_per_second)
{
	json_t *times = json_object(), *floors = json_object(), *label;
	const char *name;

	json_object_foreach(profile.labels, name, label) {
		const json_int_t index = json_integer_value(label);
		if (index == 0 && !profile.engine->device->profile)
			continue;
		bolt_record_set(times, name, 1000 * profile.timing.seconds[index] / (double)pass_count);
		bolt_record_set(floors, name, 1000 * profile.bytes[index] / bytes_per_second / (double)pass_count);
	}
	json_object_set_new(record, "profile", times);
	json_object_set_new(record, "profile_floor", floors);
	json_decref(profile.labels);
	profile.engine->device->ops = profile.engine->ops;
	profile.engine->device->profile = nullptr;
}
