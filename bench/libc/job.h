// bench-libc writes and reads checkpoints through the C library, with a process
// for each rank. Go programs bypass libc, so they cannot measure libcrfs.so.
// Any failure ends the program with a message.
#ifndef JOB_H
#define JOB_H

#include <stddef.h>
#include <sys/types.h>

enum { MAX_WRITE_BYTES = 4 << 20, READ_BYTES = 1 << 20 };

struct job {
	const char *pattern, *dir;
	int ranks;
	off_t share_bytes; // what each rank moves
	int round;         // chooses the content
	long apart_ms;     // between the starts of two ranks
};

// timing is in seconds since the first rank began.
struct timing {
	double stall, end;
};

// content.c
void content_start(int round);
// content_at returns MAX_WRITE_BYTES of what a file should hold.
const char *content_at(int file, off_t offset);
void content_compare(int file, off_t offset, const char *got, size_t bytes);
const char *path_of(const struct job *job, int file);

// ranks.c
double now(void);
void *shared_memory(size_t bytes);
// run_ranks times the slowest. A rank returns the time of its last write or read.
struct timing run_ranks(const struct job *job, double (*rank)(const struct job *, int));

// write.c
struct timing write_checkpoint(const struct job *job);
// restart_checkpoint has each rank read and compare what it wrote.
struct timing restart_checkpoint(const struct job *job);
void verify_checkpoint(const struct job *job);

// restart.c
// load_checkpoint has every rank load file 0, and afterwards compares what each got.
struct timing load_checkpoint(const struct job *job);

#endif
