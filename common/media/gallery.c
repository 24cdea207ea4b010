/* A file is decoded once, and its rows are kept, for as long as it is in use and for a while after. */
#include <errno.h>
#include <openssl/sha.h>
#include <sys/stat.h>

#include "media/medium.h"

enum { DECODERS = 2, IDLE_BYTES = 512 << 20 };

void bolt_gallery_open(struct bolt_gallery *g, const struct bolt_gallery_options *options)
{
	*g = (struct bolt_gallery){ *options, PTHREAD_MUTEX_INITIALIZER };
	sem_init(&g->decoders, 0, DECODERS);
}

void bolt_gallery_close(struct bolt_gallery *g)
{
	for (struct bolt_medium *m; (m = g->media);) {
		g->media = m->next;
		bolt_medium_free(m);
	}
}

static int make_key(uint32_t *key, struct bolt_media_source source, struct bolt_error *e)
{
	struct stat about;

	if (!source.path) {
		SHA256((const uint8_t *)source.base64.data, source.base64.size, (uint8_t *)key);
	} else if (stat(source.path, &about) == 0) {
		const uint64_t identity[] = { about.st_dev, about.st_ino, about.st_size, about.st_ctim.tv_sec,
			                      about.st_ctim.tv_nsec };
		SHA256((const uint8_t *)identity, sizeof identity, (uint8_t *)key);
	} else {
		return bolt_fail(e, "%s: %s", source.path, strerror(errno));
	}
	*key ^= source.video + 2 * !source.path;
	return 0;
}

/* Brings it to the front.  If it is not there, that is `fresh`, which may be NULL. */
static struct bolt_medium *use(struct bolt_gallery *g, const uint32_t *key, struct bolt_medium *fresh)
{
	struct bolt_medium **at = &g->media;

	pthread_mutex_lock(&g->lock);
	while (*at && memcmp((*at)->key, key, sizeof(*at)->key) != 0)
		at = &(*at)->next;
	struct bolt_medium *m = *at ? *at : fresh;
	if (*at)
		*at = m->next;
	if (m) {
		m->next = g->media;
		g->media = m;
		m->users++;
	}
	pthread_mutex_unlock(&g->lock);
	return m;
}

struct bolt_medium *bolt_gallery_get(struct bolt_gallery *g, struct bolt_media_source source, struct bolt_error *e)
{
	uint32_t key[BOLT_DIGEST_WORDS];
	struct bolt_medium *m, *fresh;

	if (*g->options.refusal.text) {
		*e = g->options.refusal;
		return NULL;
	}
	if (make_key(key, source, e) < 0)
		return NULL;
	if ((m = use(g, key, NULL)) || !(fresh = bolt_alloc(1, sizeof *fresh, e)))
		return m;
	memcpy(fresh->key, key, sizeof key);
	while (sem_wait(&g->decoders) < 0)
		continue;
	if (bolt_medium_read(fresh, source, &g->options, e) == 0)
		m = use(g, key, fresh);
	sem_post(&g->decoders);
	if (m != fresh)
		bolt_medium_free(fresh);
	return m;
}

void bolt_gallery_hold(struct bolt_gallery *g, struct bolt_medium *m)
{
	use(g, m->key, NULL);
}

/* The last that was used stays, however large. */
void bolt_gallery_put(struct bolt_gallery *g, struct bolt_medium *medium)
{
	size_t idle = 0;

	pthread_mutex_lock(&g->lock);
	medium->users--;
	for (struct bolt_medium **at = &g->media, *m; (m = *at);) {
		const size_t floats =
		        bolt_grid_patches(m->grid) * MAX(bolt_medium_patch_values(m), g->options.sight.width / 4);
		idle += m->users ? 0 : m->pictures * floats * sizeof(float);
		if (m->users || idle <= IDLE_BYTES || m == g->media) {
			at = &m->next;
			continue;
		}
		*at = m->next;
		bolt_medium_free(m);
	}
	pthread_mutex_unlock(&g->lock);
}
