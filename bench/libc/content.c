// The files of a job: their names, and incompressible bytes known for any offset.
#include "job.h"

#include <err.h>
#include <limits.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

// A prime number of pages, so that a block in the wrong place does not match there.
enum { PAGE_BYTES = 4096, PERIOD_BYTES = 4093 * PAGE_BYTES };

static _Alignas(PAGE_BYTES) char noise[PERIOD_BYTES + MAX_WRITE_BYTES];

void content_start(int round) {
	uint64_t state = 0x9e3779b97f4a7c15 * ((uint64_t)round + 1);
	for (size_t at = 0; at < PERIOD_BYTES; at += sizeof state) {
		state ^= state << 13;
		state ^= state >> 7;
		state ^= state << 17;
		memcpy(noise + at, &state, sizeof state);
	}
	memcpy(noise + PERIOD_BYTES, noise, MAX_WRITE_BYTES);
}

const char *content_at(int file, off_t offset) { return noise + (offset + (off_t)file * 1009 * PAGE_BYTES) % PERIOD_BYTES; }

void content_compare(int file, off_t offset, const char *got, size_t bytes) {
	for (size_t done = 0; done < bytes; done += READ_BYTES) {
		off_t at = offset + (off_t)done;
		if (memcmp(got + done, content_at(file, at), bytes - done < READ_BYTES ? bytes - done : READ_BYTES) != 0) {
			errx(1, "file %d: the bytes after offset %lld are not those written", file, (long long)at);
		}
	}
}

const char *path_of(const struct job *job, int file) {
	static char path[PATH_MAX];
	if (snprintf(path, sizeof path, "%s/%d", job->dir, file) >= PATH_MAX) {
		errx(1, "%s: the name is too long", job->dir);
	}
	return path;
}
