// A restart in which every rank loads the same file.
#include "job.h"

#include <err.h>
#include <fcntl.h>
#include <stdbool.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

static char *loaded; // a copy for each rank, which outlives it

static bool by_read(int fd, char *to, size_t size) {
	for (size_t at = 0; at < size;) {
		ssize_t bytes = read(fd, to + at, size - at < READ_BYTES ? size - at : READ_BYTES);
		if (bytes == 0) {
			errx(1, "the file ends after %zu bytes of %zu", at, size);
		}
		if (bytes < 0) {
			return false;
		}
		at += (size_t)bytes;
	}
	return true;
}

// The mapping is shared and read-only, as np.load makes it.
static bool by_mmap(int fd, char *to, size_t size) {
	char *mapped = mmap(NULL, size, PROT_READ, MAP_SHARED, fd, 0);
	if (mapped == MAP_FAILED) {
		return false;
	}
	// One large memcpy could go backwards, or touch several pages by turns.
	for (size_t at = 0; at < size; at += 4096) {
		memcpy(to + at, mapped + at, size - at < 4096 ? size - at : 4096);
	}
	return munmap(mapped, size) == 0;
}

static double load(const struct job *job, int rank) {
	const char *path = path_of(job, 0);
	bool (*copy)(int, char *, size_t) = strcmp(job->pattern, "mmap") == 0 ? by_mmap : by_read;
	int fd = open(path, O_RDONLY);
	if (fd < 0 || !copy(fd, loaded + rank * job->share_bytes, (size_t)job->share_bytes) || close(fd)) {
		err(1, "%s %s", job->pattern, path);
	}
	return now();
}

struct timing load_checkpoint(const struct job *job) {
	if (strcmp(job->pattern, "read") != 0 && strcmp(job->pattern, "mmap") != 0) {
		errx(2, "there is no pattern %s", job->pattern);
	}
	loaded = shared_memory((size_t)(job->ranks * job->share_bytes));
	struct timing took = run_ranks(job, load);
	for (int rank = 0; rank < job->ranks; rank++) {
		content_compare(0, 0, loaded + rank * job->share_bytes, (size_t)job->share_bytes);
	}
	return took;
}
