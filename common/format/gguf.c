/* Reads GGUF, versions 2 and 3.  Every count and length is checked against the bytes that are left. */
#include <math.h>
#include <stdlib.h>

#include "format/store.h"

enum { MAX_KEYS = 1 << 16, MAX_TENSORS = 1 << 20 };

/* Reading past the end gives zeros and sets `overrun`. */
struct cursor {
	const uint8_t *at, *end;
	bool overrun;
};

static const uint8_t *take(struct cursor *c, uint64_t count, size_t size)
{
	const uint8_t *start = c->at;

	if (c->overrun || count > (size_t)(c->end - c->at) / size)
		c->overrun = true;
	else
		c->at += count * size;
	return start;
}

static uint64_t take_integer(struct cursor *c, size_t size)
{
	const uint8_t *bytes = take(c, 1, size);
	uint64_t value = 0;

	if (!c->overrun)
		memcpy(&value, bytes, size);
	return value;
}

static struct bolt_str take_string(struct cursor *c)
{
	uint64_t size = take_integer(c, 8);
	const uint8_t *bytes = take(c, size, 1);

	return (struct bolt_str){ (const char *)bytes, c->overrun ? 0 : size };
}

static size_t number_size(uint64_t type)
{
	static const uint8_t sizes[] = { 1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8 };

	return type < LEN(sizes) ? sizes[type] : 0;
}

static int read_key(struct cursor *c, struct bolt_gguf_key *key, struct bolt_error *e)
{
	key->name = take_string(c);
	uint64_t type = take_integer(c, 4);
	key->array = type == GGUF_ARRAY;
	if (key->array)
		type = take_integer(c, 4);
	key->count = key->array ? take_integer(c, 8) : 1;
	key->type = (enum bolt_gguf_type)type;
	key->data = c->at;
	if (number_size(type))
		take(c, key->count, number_size(type));
	else if (type == GGUF_STRING)
		for (uint64_t i = 0; i < key->count && !c->overrun; i++)
			take_string(c);
	else
		return bolt_fail(e, "damaged: a key has a value of unknown type %u", (unsigned)type);
	key->end = c->at;
	return 0;
}

/* With no area it only steps over the entry. */
static int read_tensor(struct cursor *c, struct bolt_store *store, const struct bolt_mapped *area, uint64_t alignment,
                       struct bolt_error *e)
{
	struct bolt_tensor t = { .size = { 1, 1, 1, 1 } };
	struct bolt_str name = take_string(c);
	uint64_t rank = take_integer(c, 4);

	if (rank > LEN(t.size))
		return bolt_fail(e, "damaged: a tensor has %u dimensions", (unsigned)rank);
	for (size_t i = 0; i < rank; i++)
		t.size[i] = take_integer(c, 8);
	const uint64_t type = take_integer(c, 4);
	t.type = (enum bolt_type)MIN(type, BOLT_EXL3 - 1);
	t.type_name = bolt_type_info(t.type).name;
	t.readable = bolt_type_info(t.type).bytes != 0;
	uint64_t offset = take_integer(c, 8);
	if (offset % alignment)
		return bolt_fail(e, "damaged: a tensor's data is not aligned");
	return area ? bolt_store_add_tensor(store, t, name, *area, offset, e) : 0;
}

static int overran(struct bolt_error *e)
{
	return bolt_fail(e, "truncated or damaged: the header runs past the end of the file");
}

static int read_tensors(struct cursor c, struct bolt_store *store, const struct bolt_gguf *g, uint64_t count,
                        struct bolt_error *e)
{
	const struct bolt_mapped *file = &store->files[store->file_count - 1];
	const struct bolt_gguf_key *key = bolt_gguf_find(g, "general.alignment");
	double given = key ? bolt_gguf_number(key, 0) : GGUF_ALIGNMENT;
	struct cursor ahead = c;

	if (!(given >= 1 && given <= 1 << 30))
		return bolt_fail(e, "damaged: general.alignment is %g", given);
	size_t alignment = (size_t)given;
	for (uint64_t i = 0; i < count && !ahead.overrun; i++)
		if (read_tensor(&ahead, store, NULL, alignment, e) < 0)
			return -1;
	if (ahead.overrun)
		return overran(e);
	size_t start = MIN(roundup((size_t)(ahead.at - file->data), alignment), file->size);
	const struct bolt_mapped area = { file->data + start, file->size - start };
	if (bolt_store_reserve(store, count, e) < 0)
		return -1;
	for (uint64_t i = 0; i < count; i++)
		if (read_tensor(&c, store, &area, alignment, e) < 0)
			return -1;
	return 0;
}

static int read_header(struct bolt_store *store, struct bolt_gguf *g, const struct bolt_mapped *file,
                       struct bolt_error *e)
{
	struct cursor c = { file->data, file->data + file->size };

	if (take_integer(&c, 4) != GGUF_MAGIC)
		return bolt_fail(e, "not a GGUF file");
	uint64_t version = take_integer(&c, 4), tensors = take_integer(&c, 8), keys = take_integer(&c, 8);
	if (c.overrun)
		return overran(e);
	if (version != 2 && version != 3)
		return bolt_fail(e, "GGUF version %u is not supported", (unsigned)version);
	if (keys > MAX_KEYS || tensors > MAX_TENSORS)
		return bolt_fail(e, "damaged: it claims more than %d keys or %d tensors", MAX_KEYS, MAX_TENSORS);
	if (!(g->keys = bolt_alloc(keys, sizeof *g->keys, e)))
		return -1;
	for (; g->key_count < keys && !c.overrun; g->key_count++)
		if (read_key(&c, &g->keys[g->key_count], e) < 0)
			return -1;
	return c.overrun ? overran(e) : read_tensors(c, store, g, tensors, e);
}

#define PART_ENDING "-00000-of-00000.gguf"

unsigned bolt_gguf_part(const char *name, unsigned *count)
{
	const char *ending = name + MAX(strlen(name), strlen(PART_ENDING)) - strlen(PART_ENDING);

	for (size_t i = 0; i < sizeof PART_ENDING; i++)
		if (PART_ENDING[i] == '0' ? ending[i] < '0' || ending[i] > '9' : ending[i] != PART_ENDING[i])
			return 0;
	*count = (unsigned)strtoul(ending + strlen("-00000-of-"), NULL, 10);
	return (unsigned)strtoul(ending + 1, NULL, 10);
}

void bolt_gguf_name_part(char *name, unsigned part)
{
	for (char *first = name + strlen(name) - strlen(PART_ENDING) + 1, *at = first + 5; at > first; part /= 10)
		*--at = (char)('0' + part % 10);
}

static int read_part(struct bolt_store *store, struct bolt_gguf *g, const char *path, unsigned index,
                     struct bolt_error *e)
{
	const struct bolt_mapped *file = bolt_store_add_file(store, path, e);

	if (!file)
		return -1;
	if (read_header(store, g, file, e) < 0)
		return bolt_fail_in(e, "%s", path);
	const double own = bolt_gguf_number(bolt_gguf_find(g, "split.no"), 0);
	return fmax(own, 0) == index ? 0
	                             : bolt_fail(e, "%s: it is part %g of a split GGUF, not part %u", path,
	                                         fmax(own, 0) + 1, index + 1);
}

/* Any part stands for them all.  The first has the keys. */
int bolt_gguf_read(struct bolt_store *store, struct bolt_error *e)
{
	char path[BOLT_PATH_MAX];
	unsigned parts = 1;

	if (bolt_gguf_part(store->path, &parts))
		bolt_gguf_name_part(store->path, 1);
	int status = read_part(store, &store->gguf, memcpy(path, store->path, sizeof path), 0, e);
	const double count = status < 0 ? 0 : bolt_gguf_number(bolt_gguf_find(&store->gguf, "split.count"), 0);
	if (status == 0 && fmax(count, 1) != parts)
		return bolt_fail(e, "%s: it is the first of %g parts, whose names must end as in -00001-of-%05g.gguf",
		                 path, fmax(count, 1), fmax(count, 1));
	for (unsigned i = 1; i < parts && status == 0; i++) {
		struct bolt_gguf keys = { 0 };
		bolt_gguf_name_part(path, i + 1);
		status = read_part(store, &keys, path, i, e);
		free(keys.keys);
	}
	return status;
}

const struct bolt_gguf_key *bolt_gguf_find(const struct bolt_gguf *g, const char *name)
{
	for (size_t i = 0; i < g->key_count; i++)
		if (bolt_str_is(g->keys[i].name, name))
			return &g->keys[i];
	return NULL;
}

double bolt_gguf_number(const struct bolt_gguf_key *key, size_t index)
{
	union {
		uint64_t whole;
		float f32;
		double f64;
	} value = { 0 };

	if (!key || key->type == GGUF_STRING || (key->array && index >= key->count))
		return NAN;
	size_t size = number_size(key->type), spare = 64 - 8 * size;
	memcpy(&value, key->data + (key->array ? index * size : 0), size);
	switch (key->type) {
	case GGUF_F32:
		return value.f32;
	case GGUF_F64:
		return value.f64;
	case GGUF_I8:
	case GGUF_I16:
	case GGUF_I32:
	case GGUF_I64:
		return (double)((int64_t)(value.whole << spare) >> spare);
	default:
		return (double)value.whole;
	}
}

struct bolt_str bolt_gguf_next_string(const uint8_t **cursor)
{
	uint64_t size;

	memcpy(&size, *cursor, sizeof size);
	*cursor += sizeof size + size;
	return (struct bolt_str){ (const char *)*cursor - size, size };
}

struct bolt_str bolt_gguf_string(const struct bolt_gguf *g, const char *name)
{
	const struct bolt_gguf_key *key = bolt_gguf_find(g, name);

	if (!key || key->type != GGUF_STRING || key->array)
		return bolt_str("");
	return bolt_gguf_next_string(&(const uint8_t *){ key->data });
}
