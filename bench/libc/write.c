// The patterns of writing. All but stdio are those of "crfs bench".
#include "job.h"

#include <err.h>
#include <fcntl.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { STRIDE_BYTES = 47008, RECORD_BYTES = 24 };

static bool is(const struct job *job, const char *pattern) { return strcmp(job->pattern, pattern) == 0; }

static off_t least(off_t a, off_t b) { return a < b ? a : b; }

static off_t between(off_t low, off_t high) { return low + lrand48() % (high - low + 1); }

// image_bytes models the sizes that BLCR writes. It is not a trace.
static off_t image_bytes(void) {
	off_t permille = between(0, 999);
	return permille < 510   ? between(8, 64)
	       : permille < 610 ? between(64, 4095)
	       : permille < 975 ? 4096 * between(1, 4)
	       : permille < 996 ? 4096 * between(5, 104)
	                        : 4096 * between(256, 955);
}

static int create(const char *path) {
	int fd = open(path, O_WRONLY | O_CREAT, 0644);
	if (fd < 0) {
		err(1, "%s", path);
	}
	return fd;
}

static double finish(int fd, const char *path) {
	double last_write = now();
	if (fsync(fd) || close(fd)) {
		err(1, "%s", path);
	}
	return last_write;
}

static double write_in_sequence(const struct job *job, int rank) {
	const char *path = path_of(job, rank);
	off_t fixed = is(job, "large") ? 1 << 20 : is(job, "small") ? 4096 : 0;
	int fd = create(path);
	srand48(rank);
	for (off_t at = 0, bytes; at < job->share_bytes; at += bytes) {
		bytes = least(fixed ? fixed : image_bytes(), job->share_bytes - at);
		if (write(fd, content_at(rank, at), (size_t)bytes) != bytes) {
			err(1, "%s: write at %lld", path, (long long)at);
		}
	}
	return finish(fd, path);
}

static double write_strided(const struct job *job, int rank) {
	const char *path = path_of(job, 0);
	off_t size = job->share_bytes * job->ranks;
	int fd = create(path);
	for (off_t at = (off_t)rank * STRIDE_BYTES; at < size; at += (off_t)job->ranks * STRIDE_BYTES) {
		off_t bytes = least(STRIDE_BYTES, size - at);
		if (pwrite(fd, content_at(0, at), (size_t)bytes, at) != bytes) {
			err(1, "%s: write at %lld", path, (long long)at);
		}
	}
	return finish(fd, path);
}

static double write_stream(const struct job *job, int rank) {
	const char *path = path_of(job, rank);
	FILE *stream = fopen(path, "w");
	if (!stream) {
		err(1, "%s", path);
	}
	for (off_t at = 0; at < job->share_bytes; at += RECORD_BYTES) {
		if (fwrite(content_at(rank, at), (size_t)least(RECORD_BYTES, job->share_bytes - at), 1, stream) != 1) {
			err(1, "%s: write at %lld", path, (long long)at);
		}
	}
	double last_write = now();
	if (fflush(stream) || fsync(fileno(stream)) || fclose(stream)) {
		err(1, "%s", path);
	}
	return last_write;
}

struct timing write_checkpoint(const struct job *job) {
	if (is(job, "large") || is(job, "blcr") || is(job, "small")) {
		return run_ranks(job, write_in_sequence);
	}
	if (is(job, "strided")) {
		return run_ranks(job, write_strided);
	}
	if (is(job, "stdio")) {
		return run_ranks(job, write_stream);
	}
	errx(2, "there is no pattern %s", job->pattern);
}

static void verify_file(const struct job *job, int file, off_t size) {
	static char got[READ_BYTES];
	const char *path = path_of(job, file);
	int fd = open(path, O_RDONLY);
	if (fd < 0) {
		err(1, "%s", path);
	}
	off_t at = 0;
	ssize_t bytes;
	for (; (bytes = read(fd, got, sizeof got)) > 0; at += bytes) {
		content_compare(file, at, got, (size_t)bytes);
	}
	if (bytes < 0 || close(fd)) {
		err(1, "%s", path);
	}
	if (at != size) {
		errx(1, "%s holds %lld bytes, not the %lld written", path, (long long)at, (long long)size);
	}
}

static double verify_own_file(const struct job *job, int rank) {
	verify_file(job, rank, job->share_bytes);
	return now();
}

static double verify_own_records(const struct job *job, int rank) {
	static char got[STRIDE_BYTES];
	const char *path = path_of(job, 0);
	off_t size = job->share_bytes * job->ranks;
	int fd = open(path, O_RDONLY);
	if (fd < 0) {
		err(1, "%s", path);
	}
	for (off_t at = (off_t)rank * STRIDE_BYTES; at < size; at += (off_t)job->ranks * STRIDE_BYTES) {
		off_t bytes = least(STRIDE_BYTES, size - at);
		if (pread(fd, got, (size_t)bytes, at) != bytes) {
			err(1, "%s: read at %lld", path, (long long)at);
		}
		content_compare(0, at, got, (size_t)bytes);
	}
	if (close(fd)) {
		err(1, "%s", path);
	}
	return now();
}

struct timing restart_checkpoint(const struct job *job) { return run_ranks(job, is(job, "strided") ? verify_own_records : verify_own_file); }

void verify_checkpoint(const struct job *job) {
	if (is(job, "strided")) {
		verify_file(job, 0, job->share_bytes * job->ranks);
	} else {
		run_ranks(job, verify_own_file);
	}
}
