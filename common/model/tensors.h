/* The one table of a model's tensors: which there are, how large, and what each format calls them. */
#pragma once

#include "model/shape.h"
#include "model/weight.h"

/* The parts of the trunk, then those of a layer. */
enum bolt_part {
	BOLT_EMBEDDING,
	BOLT_FINAL_NORM,
	BOLT_HEAD,
	BOLT_NORM,
	BOLT_SSM_IN,
	BOLT_SSM_TAPS,
	BOLT_SSM_CONV_BIAS,
	BOLT_SSM_DT_BIAS,
	BOLT_SSM_A,
	BOLT_SSM_D,
	BOLT_SSM_NORM,
	BOLT_SSM_OUT,
	BOLT_QUERY,
	BOLT_KEY,
	BOLT_VALUE,
	BOLT_ATTENTION_OUT,
	BOLT_ROUTER,
	BOLT_ROUTER_BIAS,
	BOLT_LATENT_IN,
	BOLT_LATENT_OUT,
	BOLT_EXPERTS_UP,
	BOLT_EXPERTS_DOWN,
	BOLT_SHARED_UP,
	BOLT_SHARED_DOWN,
	BOLT_MLP_GATE,
	BOLT_MLP_UP,
	BOLT_MLP_DOWN,
	BOLT_PART_COUNT,
};

/* One tensor of one model. */
struct bolt_tensor_spec {
	enum bolt_part part;
	uint32_t layer; /* the layer count, for a part of the trunk */
	enum bolt_form form;
	enum bolt_type type; /* in NVIDIA's GGUF */
	uint32_t rank;
	uint64_t size[3]; /* as in a GGUF: inputs, outputs, experts; 1 beyond the rank */
};

/* Steps *spec, which starts zeroed, to the model's next tensor.  False after the last. */
bool bolt_next_tensor(const struct bolt_shape *s, struct bolt_tensor_spec *spec);

/* A matrix's name ends in `suffix`, such as "scale"; NULL means "weight". */
const char *bolt_gguf_name(char name[BOLT_NAME_MAX], const struct bolt_shape *s, enum bolt_part part, uint32_t layer,
                           const char *suffix);

/* Checkpoints differ in what comes before their names, such as "language_model." and "backbone.". */
struct bolt_prefixes {
	const char *model, *trunk;
};

struct bolt_prefixes bolt_checkpoint_prefixes(const struct bolt_store *store, const struct bolt_shape *s);

/* A checkpoint has one tensor for each expert of a stack. */
const char *bolt_checkpoint_name(char name[BOLT_NAME_MAX], const struct bolt_shape *s, struct bolt_prefixes prefixes,
                                 const struct bolt_tensor_spec *spec, uint32_t expert, const char *suffix);
