/*
 * Video, and the rarer kinds of image.  ffmpeg gets its input as an open file, and may use only formats that hold all
 * their own data: a playlist or a script could otherwise lead it to other files, or to the network.
 */
#include <errno.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "media/picture.h"

#define AS_PAM "-pix_fmt", "rgba", "-c:v", "pam", "-f", "image2pipe"

enum { SILENT_SECONDS = 120, MOST_PACKETS = 1000 * BOLT_MOST_SECONDS };

static const char formats[] =
        "mov,matroska,avi,mpegts,mpeg,flv,ogg,asf,ivf,yuv4mpegpipe,h264,hevc,gif,gif_pipe,apng,ico,"
        "webp_pipe,bmp_pipe,tiff_pipe,pam_pipe,pbm_pipe,pgm_pipe,ppm_pipe,j2k_pipe,jpegxl_pipe,"
        "qoi_pipe,psd_pipe,png_pipe,jpeg_pipe";

struct ffmpeg {
	pid_t pid;
	FILE *out;
	int complaints;
};

int bolt_memory_file(struct bolt_str bytes, struct bolt_error *e)
{
	const int fd = memfd_create("media", MFD_CLOEXEC);

	if (fd >= 0 && write(fd, bytes.data, bytes.size) == (ssize_t)bytes.size)
		return fd;
	bolt_error_set(e, "%s", strerror(errno));
	if (fd >= 0)
		close(fd);
	return -1;
}

static int spawn(pid_t *pid, const char *const *argv, const int streams[3])
{
	posix_spawn_file_actions_t actions;
	posix_spawnattr_t attributes;
	sigset_t none;

	sigemptyset(&none);
	posix_spawnattr_init(&attributes);
	posix_spawnattr_setsigmask(&attributes, &none);
	posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK);
	posix_spawn_file_actions_init(&actions);
	for (int i = 0; i < 3; i++)
		posix_spawn_file_actions_adddup2(&actions, streams[i], i);
	const int error = posix_spawnp(pid, *argv, &actions, &attributes, (char *const *)argv, environ);
	posix_spawn_file_actions_destroy(&actions);
	posix_spawnattr_destroy(&attributes);
	return error;
}

/* Its output is a socket, since reading one can time out. */
static int start(struct ffmpeg *f, int file, const char *const *words, struct bolt_error *e)
{
	const char *argv[48] = { "ffmpeg",
		                 "-nostdin",
		                 "-v",
		                 "error",
		                 "-xerror",
		                 "-protocol_whitelist",
		                 "file",
		                 "-format_whitelist",
		                 formats,
		                 "-max_pixels",
		                 "134217728",
		                 "-i",
		                 "file:/dev/stdin",
		                 "-map",
		                 "0:V:0" };
	size_t count = 0;
	int ends[2];

	static_assert(BOLT_MOST_PIXELS == 134217728, "ffmpeg has the same limit");
	while (argv[count])
		count++;
	while (*words)
		argv[count++] = *words++;
	argv[count] = "pipe:1";
	*f = (struct ffmpeg){ .complaints = bolt_memory_file(bolt_str(""), e) };
	if (f->complaints < 0 || socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) < 0)
		return bolt_fail(e, "cannot start ffmpeg: %s", strerror(errno));
	setsockopt(ends[0], SOL_SOCKET, SO_RCVTIMEO, &(struct timeval){ SILENT_SECONDS }, sizeof(struct timeval));
	const int error = (f->out = fdopen(ends[0], "r"))
	                          ? spawn(&f->pid, argv, (const int[]){ file, ends[1], f->complaints })
	                          : errno;
	close(ends[1]);
	if (!f->out)
		close(ends[0]);
	if (error == ENOENT)
		return bolt_fail(e, "this needs ffmpeg, which is not installed");
	return error ? bolt_fail(e, "cannot start ffmpeg: %s", strerror(error)) : 0;
}

/* Its first complaint is the cause, after the name of the part that made it. */
static int blame(const struct ffmpeg *f, struct bolt_error *e)
{
	char text[256] = "";
	const char *cause = text;

	if (pread(f->complaints, text, sizeof text - 1, 0) <= 0)
		return bolt_fail(e, "ffmpeg found no picture in it, or was stopped");
	text[strcspn(text, "\r\n")] = '\0';
	for (char *at = text; *at; at++) {
		*at = (char)(*at < ' ' || *at > '~' ? '?' : *at);
		if (strncmp(at, "] ", 2) == 0 || strncmp(at, "stdin: ", 7) == 0)
			cause = strchr(at, ' ') + 1;
	}
	return bolt_fail(e, "ffmpeg cannot read it: %s",
	                 strstr(cause, "whitelist") ? "its format is not one of those allowed" : cause);
}

/* `status` is that of the reading, and 1 if that found too little. */
static int finish(struct ffmpeg *f, int status, struct bolt_error *e)
{
	int ending = 0;

	if (status >= 0 && getc(f->out) == EOF && ferror(f->out))
		status = bolt_fail(e, "ffmpeg gave nothing for %d seconds, or was stopped", SILENT_SECONDS);
	if (f->pid && (status < 0 || !feof(f->out)))
		kill(f->pid, SIGKILL);
	while (f->pid && waitpid(f->pid, &ending, 0) < 0 && errno == EINTR)
		continue;
	if (status > 0 || (status == 0 && ending))
		status = blame(f, e);
	if (f->out)
		fclose(f->out);
	if (f->complaints >= 0)
		close(f->complaints);
	return status;
}

/* 1 if there is none. */
static int read_picture(struct ffmpeg *f, struct bolt_pixels *p, struct bolt_error *e)
{
	uint32_t width = 0, height = 0;
	char line[64];

	while (fgets(line, sizeof line, f->out)) {
		struct bolt_str rest = bolt_str(line);
		if (bolt_str_skip(&rest, "WIDTH "))
			width = (uint32_t)strtoul(rest.data, NULL, 10);
		if (bolt_str_skip(&rest, "HEIGHT "))
			height = (uint32_t)strtoul(rest.data, NULL, 10);
		if (!bolt_str_starts(rest, "ENDHDR"))
			continue;
		if (bolt_pixels_alloc(p, width, height, e) < 0)
			return -1;
		if (fread(p->rgb, 4 * (size_t)width, height, f->out) < height)
			return 1;
		bolt_pixels_flatten(p);
		return 0;
	}
	return 1;
}

int bolt_ffmpeg_image(struct bolt_pixels *p, int file, struct bolt_error *e)
{
	struct ffmpeg f;
	const int status = start(&f, file, (const char *[]){ "-frames:v", "1", AS_PAM, NULL }, e);

	return finish(&f, status < 0 ? -1 : read_picture(&f, p, e), e);
}

struct survey {
	double frames, first, last; /* the last two in seconds */
	unsigned long height;
};

/* After its headings, a line for each packet: the stream, two times, a duration.  One of the times may be missing. */
static int read_packets(struct ffmpeg *f, struct survey *s, struct bolt_error *e)
{
	double unit = 0;
	char line[512], *at;

	while (fgets(line, sizeof line, f->out)) {
		struct bolt_str rest = bolt_str(line);
		if (bolt_str_skip(&rest, "#tb 0:")) {
			unit = strtod(rest.data, &at);
			unit /= strtod(at + (*at == '/'), NULL);
		} else if (bolt_str_skip(&rest, "#dimensions 0:") && strchr(line, 'x')) {
			s->height = strtoul(strchr(line, 'x') + 1, NULL, 10);
		} else if (bolt_str_skip(&rest, "0,")) {
			const double decoded = strtod(rest.data, &at), shown = strtod(at + (*at == ','), &at),
			             time = unit * (shown > -0x1p62 ? shown : decoded);
			if (time < 0) /* it was cut away */
				continue;
			s->first = s->frames++ ? fmin(s->first, time) : time;
			s->last = fmax(s->last, time + unit * strtod(at + (*at == ','), NULL));
		}
		if (s->last - s->first > BOLT_MOST_SECONDS || s->frames > MOST_PACKETS)
			return bolt_fail(e, "it is longer than the limit of %d minutes", BOLT_MOST_SECONDS / 60);
	}
	return s->frames == 0;
}

/* Returns how many of the source's frames lie between two that are taken. */
static double plan_clip(struct bolt_clip *clip, const struct survey *s)
{
	const double seconds = fmax(s->last - s->first, 1e-3), fps = s->frames / seconds,
	             rate = s->height > 720 ? 1 : 2, most = BOLT_MOST_FRAMES * rate / 2,
	             wanted = fmax(floor(seconds * rate + 1e-3), 1);
	const double step = fmax(wanted > most ? s->frames / most : rint(fps / rate * 1e4) / 1e4, 1);

	clip->count = (uint32_t)fmin(fmin(wanted, most), s->frames);
	/* The reference counts in whole milliseconds a frame, so that frame 15 of 30 a second is at 0.49. */
	for (uint32_t i = 0; i < clip->count; i++)
		clip->milliseconds[i] = (uint32_t)(round(i * step) * trunc(1000 / fps + 1e-2));
	return step;
}

int bolt_ffmpeg_clip(struct bolt_clip *clip, int file,
                     int (*take)(void *context, const struct bolt_pixels *p, uint32_t index, struct bolt_error *e),
                     void *context, struct bolt_error *e)
{
	struct survey survey = { 0 };
	struct bolt_pixels p = { 0 };
	struct ffmpeg f;
	char filter[160], count[16];
	uint32_t taken = 0;
	int status = start(&f, file, (const char *[]){ "-c", "copy", "-f", "framecrc", NULL }, e);

	if (finish(&f, status < 0 ? -1 : read_packets(&f, &survey, e), e) < 0)
		return -1;
	const double step = plan_clip(clip, &survey);
	snprintf(filter, sizeof filter, "select='eq(n,round(round(n/%.17g)*%.17g))',settb=1,setpts=N", step, step);
	snprintf(count, sizeof count, "%u", clip->count);
	status = start(&f, file, (const char *[]){ "-vf", filter, "-r", "1", "-frames:v", count, AS_PAM, NULL }, e);
	while (status == 0 && taken < clip->count && (status = read_picture(&f, &p, e)) == 0)
		status = take(context, &p, taken++, e);
	free(p.rgb);
	clip->count = taken;
	return finish(&f, status > 0 && taken ? 0 : status, e);
}
