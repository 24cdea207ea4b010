#include "format/blob.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <openssl/evp.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

#include "base/progress.h"

enum { TRIES = 3 }; /* in a row that bring nothing */

struct blob {
	const struct bolt_hub_file *file;
	int fd;
	uint64_t held; /* bytes on disk and in the digest */
	EVP_MD_CTX *digest;
	struct bolt_progress progress;
};

static void start_digest(struct blob *b)
{
	bool git = strlen(b->file->digest) == 40;
	char header[32];

	b->held = 0;
	EVP_DigestInit_ex(b->digest, git ? EVP_sha1() : EVP_sha256(), NULL);
	if (git)
		EVP_DigestUpdate(b->digest, header,
		                 (size_t)snprintf(header, sizeof header, "blob %" PRIu64, b->file->size) + 1);
}

static bool digest_matches(struct blob *b)
{
	unsigned char sum[EVP_MAX_MD_SIZE];
	char hex[2 * EVP_MAX_MD_SIZE + 1] = "";
	unsigned size = 0;

	EVP_DigestFinal_ex(b->digest, sum, &size);
	for (size_t i = 0; i < size; i++)
		snprintf(hex + 2 * i, 3, "%02x", sum[i]);
	return strcmp(hex, b->file->digest) == 0;
}

static void count(struct blob *b, const char *bytes, size_t size)
{
	EVP_DigestUpdate(b->digest, bytes, size);
	b->held += size;
	bolt_progress_update(&b->progress, (double)b->held, (double)b->file->size);
}

int bolt_blob_check(struct bolt_mapped file, const struct bolt_hub_file *f, struct bolt_error *e)
{
	struct blob b = { f, .digest = EVP_MD_CTX_new(), .progress = { "checking", .bytes = true } };

	if (!b.digest)
		return bolt_fail_memory(e);
	for (start_digest(&b); b.held < file.size;) {
		const struct bolt_mapped piece = { file.data + b.held, MIN(file.size - b.held, (size_t)16 << 20) };
		count(&b, (const char *)piece.data, piece.size);
		bolt_file_release(piece, false);
	}
	bolt_progress_end(&b.progress);
	const bool matches = digest_matches(&b);
	EVP_MD_CTX_free(b.digest);
	return matches ? 0 : bolt_fail(e, "damaged: it has the size of %s, but not its checksum", f->name);
}

static int receive(void *context, const char *bytes, size_t size, struct bolt_error *e)
{
	struct blob *b = context;

	if (size > b->file->size - b->held)
		return bolt_fail(e, "the hub sent more than the file's %" PRIu64 " bytes", b->file->size);
	for (ssize_t written; size; bytes += written, size -= (size_t)written) {
		if ((written = write(b->fd, bytes, size)) < 0)
			return bolt_fail(e, "cannot write: %s", strerror(errno));
		count(b, bytes, (size_t)written);
	}
	return 0;
}

static int start_again(struct blob *b, struct bolt_error *e)
{
	start_digest(b);
	return ftruncate(b->fd, 0) < 0 ? bolt_fail(e, "%s", strerror(errno)) : 0;
}

static int download(struct bolt_http *h, struct blob *b, const char *url_path, struct bolt_error *e)
{
	uint64_t furthest = b->held;

	for (int idle = 0; b->held < b->file->size;) {
		struct bolt_http_request r = { url_path, .follow = true, .from = b->held, .receive = receive,
			                       .context = b };
		if (bolt_http_send(h, &r, e) == 0)
			return 0;
		idle = b->held > furthest ? 0 : idle + 1;
		furthest = MAX(furthest, b->held);
		if (!r.worth_retrying || idle == TRIES)
			return -1;
		if (r.range_refused && start_again(b, e) < 0)
			return -1;
		sleep((unsigned)idle);
	}
	return 0;
}

static int complete(struct bolt_http *h, struct blob *b, const char *url_path, struct bolt_error *e)
{
	char piece[1 << 16];

	if (flock(b->fd, LOCK_EX | LOCK_NB) < 0 && errno == EWOULDBLOCK)
		return bolt_fail(e, "another process is downloading it");
	start_digest(b);
	b->progress = (struct bolt_progress){ "checking", .bytes = true };
	for (ssize_t got; (got = read(b->fd, piece, sizeof piece)) > 0;)
		count(b, piece, (size_t)got);
	bolt_progress_end(&b->progress);
	b->progress.label = "downloading";
	if ((b->held > b->file->size && start_again(b, e) < 0) ||
	    bolt_check_space(b->fd, b->file->size - b->held, e) < 0 || download(h, b, url_path, e) < 0)
		return -1;
	if (!digest_matches(b))
		return start_again(b, e) < 0
		               ? -1
		               : bolt_fail(e, "the checksum is wrong, so the download was dropped; try again");
	return fsync(b->fd) < 0 ? bolt_fail(e, "cannot write: %s", strerror(errno)) : 0;
}

int bolt_blob_fetch(struct bolt_http *h, const struct bolt_hub_file *f, const char *url_path, const char *path,
                    struct bolt_error *e)
{
	char partial[BOLT_PATH_MAX + 16];

	snprintf(partial, sizeof partial, "%s.incomplete", path);
	struct blob b = { f, open(partial, O_RDWR | O_CREAT | O_APPEND | O_CLOEXEC, 0666) };
	if (b.fd < 0)
		return bolt_fail(e, "%s: %s", partial, strerror(errno));
	b.digest = EVP_MD_CTX_new();
	int status = b.digest ? complete(h, &b, url_path, e) : bolt_fail_memory(e);
	bolt_progress_end(&b.progress);
	if (status == 0 && rename(partial, path) < 0)
		status = bolt_fail(e, "%s: %s", path, strerror(errno));
	EVP_MD_CTX_free(b.digest);
	close(b.fd);
	return status;
}
