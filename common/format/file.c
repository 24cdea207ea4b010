#include "format/file.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>
#include <zlib.h>

#include "base/blocks.h"

/* In whole huge pages, which the system then aligns, so that it can map the file's own with them. */
static size_t room_for(size_t size)
{
	return roundup(size + BOLT_OVERREAD, (size_t)2 << 20);
}

static int map_open_file(struct bolt_mapped *file, int fd, struct bolt_error *e)
{
	struct stat about;

	if (fd < 0 || fstat(fd, &about) < 0)
		return bolt_fail(e, "%s", strerror(errno));
	if (!S_ISREG(about.st_mode))
		return bolt_fail(e, "not a regular file");
	if (about.st_size == 0)
		return bolt_fail(e, "the file is empty");
	void *data = mmap(NULL, room_for((size_t)about.st_size), PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE,
	                  -1, 0);
	if (data != MAP_FAILED &&
	    mmap(data, (size_t)about.st_size, PROT_READ, MAP_SHARED | MAP_FIXED, fd, 0) == MAP_FAILED) {
		munmap(data, room_for((size_t)about.st_size));
		data = MAP_FAILED;
	}
	if (data == MAP_FAILED)
		return bolt_fail(e, "cannot map its %.2f GiB: %s", GIB(about.st_size),
		                 errno == ENOMEM ? "too little memory" : strerror(errno));
	*file = (struct bolt_mapped){ data, (size_t)about.st_size, about.st_dev, about.st_ino };
	return 0;
}

int bolt_file_map(struct bolt_mapped *file, const char *path, struct bolt_error *e)
{
	int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK), status = map_open_file(file, fd, e);

	if (fd >= 0)
		close(fd);
	return status < 0 ? bolt_fail_in(e, "%s", path) : 0;
}

void bolt_file_unmap(struct bolt_mapped *file)
{
	if (file->data)
		munmap((void *)file->data, room_for(file->size));
	*file = (struct bolt_mapped){ 0 };
}

static void advise(struct bolt_mapped part, int advice)
{
	size_t before = (uintptr_t)part.data % (size_t)getpagesize();

	madvise((void *)(part.data - before), before + part.size, advice);
}

void bolt_file_fetch(struct bolt_mapped part)
{
	advise(part, MADV_POPULATE_READ);
}

void bolt_file_release(struct bolt_mapped part, bool evict)
{
	/* Unless told that these are cold, a kernel that is short of memory drops experts instead. */
	advise(part, evict ? MADV_PAGEOUT : MADV_COLD);
	advise(part, MADV_DONTNEED);
}

int bolt_file_read(struct bolt_text *text, const char *path, struct bolt_error *e)
{
	gzFile f = gzopen(path, "rbe");
	char piece[1 << 16];
	int got, status;

	if (!f)
		return bolt_fail(e, "%s: %s", path, strerror(errno));
	while ((got = gzread(f, piece, sizeof piece)) > 0 && text->size <= BOLT_MAX_INPUT && !text->failed)
		bolt_text_add(text, piece, (size_t)got);
	const char *problem = gzerror(f, &status); /* it starts with the path */
	if (status != Z_OK)
		status = bolt_fail(e, "%s", problem);
	else if (text->size > BOLT_MAX_INPUT)
		status = bolt_fail(e, "%s: larger than the limit of %zu MiB", path, BOLT_MAX_INPUT >> 20);
	else if (text->failed)
		status = bolt_fail_memory(e);
	gzclose(f);
	return status;
}

struct bolt_str bolt_skip_bom(struct bolt_str s)
{
	return bolt_str_starts(s, "\xef\xbb\xbf") ? bolt_str_from(s, s.data + 3) : s;
}

const char *bolt_path_join(char *path, const char *folder, const char *name)
{
	if (snprintf(path, BOLT_PATH_MAX, "%s%s%s", folder, bolt_ends_with(folder, "/") ? "" : "/", name) < 0)
		*path = '\0';
	return path;
}

bool bolt_file_exists(const char *path)
{
	return access(path, F_OK) == 0;
}

bool bolt_is_folder(const char *path)
{
	struct stat about;

	return stat(path, &about) == 0 && S_ISDIR(about.st_mode);
}

bool bolt_ends_with(const char *name, const char *suffix)
{
	size_t size = strlen(name), n = strlen(suffix);

	return size >= n && strcasecmp(name + size - n, suffix) == 0;
}

int bolt_make_parents(const char *path, mode_t mode, struct bolt_error *e)
{
	char folder[BOLT_PATH_MAX];

	for (const char *slash = path; *slash && (slash = strchr(slash + 1, '/'));) {
		snprintf(folder, sizeof folder, "%.*s", (int)(slash - path), path);
		if (mkdir(folder, mode) < 0 && errno != EEXIST)
			return bolt_fail(e, "%s: %s", folder, strerror(errno));
	}
	return 0;
}

int bolt_check_space(int fd, uint64_t bytes, struct bolt_error *e)
{
	struct statvfs disk;

	if (fstatvfs(fd, &disk) == 0 && disk.f_blocks && disk.f_bavail * disk.f_frsize < bytes)
		return bolt_fail(e, "needs %.2f GiB of disk, and %.2f are free", GIB(bytes),
		                 GIB(disk.f_bavail * disk.f_frsize));
	return 0;
}

int bolt_new_file_open(struct bolt_new_file *f, const char *path, struct bolt_error *e)
{
	return bolt_new_file_open_as(f, path, 0666, e);
}

int bolt_new_file_open_as(struct bolt_new_file *f, const char *path, mode_t mode, struct bolt_error *e)
{
	struct stat old;
	bool exists = stat(path, &old) == 0;

	if (exists && !S_ISREG(old.st_mode))
		return bolt_fail(e, "%s: not a regular file", path);
	if (!realpath(path, f->path)) /* writing through a link leaves the link */
		snprintf(f->path, sizeof f->path, "%s", path);
	snprintf(f->temporary, sizeof f->temporary, "%s.%d.part", f->path, getpid());
	const int fd = open(f->temporary, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode);
	if (fd < 0 || !(f->stream = fdopen(fd, "w")))
		return bolt_fail(e, "%s: %s", path, strerror(errno));
	if (exists)
		fchmod(fileno(f->stream), old.st_mode & 0777);
	return 0;
}

int bolt_new_file_close(struct bolt_new_file *f, int status, struct bolt_error *e)
{
	if (status == 0)
		status = bolt_flush(f->stream, f->path, e);
	if (status == 0 && (fsync(fileno(f->stream)) < 0 || rename(f->temporary, f->path) < 0))
		status = bolt_fail(e, "%s: %s", f->path, strerror(errno));
	fclose(f->stream);
	if (status < 0)
		unlink(f->temporary);
	return status;
}

int bolt_flush(FILE *stream, const char *name, struct bolt_error *e)
{
	if (fflush(stream) == EOF || ferror(stream))
		return bolt_fail(e, "cannot write to %s: %s", name, strerror(errno));
	return 0;
}
