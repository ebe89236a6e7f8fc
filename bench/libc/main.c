// The command line. It prints the seconds to the last write or read, and to the
// last close.
#include "job.h"

#include <err.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const char usage[] = "usage: bench-libc ACTION PATTERN DIR RANKS BYTES_PER_RANK ROUND MS_APART\n"
                            "  write, restart or verify: large, blcr, small, strided or stdio\n"
                            "  load: read or mmap";

static long long number(const char *text, long long low, long long high) {
	char *end;
	long long value = strtoll(text, &end, 10);
	if (end == text || *end || value < low || value > high) {
		errx(2, "%s is not a number from %lld to %lld", text, low, high);
	}
	return value;
}

int main(int argc, char **argv) {
	if (argc != 8) {
		errx(2, "%s", usage);
	}
	struct job job = {
		.pattern = argv[2],
		.dir = argv[3],
		.ranks = (int)number(argv[4], 1, 1024),
		.share_bytes = number(argv[5], 1, 1LL << 40),
		.round = (int)number(argv[6], 0, 1 << 30),
		.apart_ms = (long)number(argv[7], 0, 60000),
	};
	content_start(job.round);
	struct timing took;
	if (strcmp(argv[1], "write") == 0) {
		took = write_checkpoint(&job);
	} else if (strcmp(argv[1], "restart") == 0) {
		took = restart_checkpoint(&job);
	} else if (strcmp(argv[1], "load") == 0) {
		took = load_checkpoint(&job);
	} else if (strcmp(argv[1], "verify") == 0) {
		verify_checkpoint(&job);
		return 0;
	} else {
		errx(2, "%s", usage);
	}
	if (printf("%.9f %.9f\n", took.stall, took.end) < 0 || fflush(stdout)) {
		err(1, "print");
	}
	return 0;
}
