/* A model's dimensions.  A model is a list of layers, each a norm and one mixer. */
#pragma once

#include "format/store.h"
#include "kernels/ops.h"

enum { BOLT_MAX_LAYERS = 512 };

enum bolt_mixer { BOLT_MAMBA, BOLT_ATTENTION, BOLT_EXPERTS, BOLT_MLP };

struct bolt_layer_shape {
	enum bolt_mixer mixer;
	uint32_t heads, kv_heads; /* attention */
	uint32_t width;           /* of the MLP, or of one expert */
	uint32_t experts, top;
};

struct bolt_shape {
	/* Each of a Llama's blocks is two layers here: attention with RoPE, then a gated MLP. */
	bool llama;
	bool tied; /* the embedding is the head too */
	uint32_t hidden, vocab, context;
	float epsilon;
	struct bolt_mamba_shape mamba;
	uint32_t head_width;
	float rope_base;
	bool rope_adjacent;
	uint32_t latent, shared; /* widths; 0 for a model without that part */
	float expert_scale;
	bool expert_normalise;
	uint32_t layer_count;
	struct bolt_layer_shape layers[BOLT_MAX_LAYERS];
};

/* Refuses what the forward pass cannot run. */
int bolt_shape_read(struct bolt_shape *s, const struct bolt_store *store, struct bolt_error *e);

/* The keys of a GGUF. */
void bolt_shape_write(const struct bolt_shape *s, struct bolt_gguf_writer *w);

/* For the readers of the two formats, which note their first failure and carry on with zeros. */
struct bolt_shape_reader {
	struct bolt_shape *shape;
	const struct bolt_store *store;
	struct bolt_error *e;
	int status;
};

#define BOLT_REQUIRED (-1.0)

/* Checks a setting that is NAN when absent. */
double bolt_shape_number(struct bolt_shape_reader *r, const char *name, double value, double otherwise);
void bolt_shape_refuse(struct bolt_shape_reader *r, bool present, const char *feature);
void bolt_shape_refuse_architecture(struct bolt_shape_reader *r, struct bolt_str name);
void bolt_shape_add_layer(struct bolt_shape_reader *r, struct bolt_layer_shape layer);

void bolt_shape_read_gguf(struct bolt_shape_reader *r);
void bolt_shape_read_config(struct bolt_shape_reader *r);
