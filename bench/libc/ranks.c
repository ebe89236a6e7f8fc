// The processes of a job, and their clock.
#include "job.h"

#include <err.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

struct moments {
	double began, stalled, ended;
};

double now(void) {
	struct timespec t;
	if (clock_gettime(CLOCK_MONOTONIC, &t)) {
		err(1, "clock_gettime");
	}
	return (double)t.tv_sec + (double)t.tv_nsec / 1e9;
}

void *shared_memory(size_t bytes) {
	void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
	if (memory == MAP_FAILED) {
		err(1, "mmap");
	}
	return memory;
}

// The gate opens once every process has closed it, so that no fork is timed.
static void await_start(const int gate[2], long delay_ms) {
	char unused;
	struct timespec delay = {delay_ms / 1000, delay_ms % 1000 * 1000000};
	if (prctl(PR_SET_PDEATHSIG, SIGKILL) || close(gate[1]) || read(gate[0], &unused, 1) || (delay_ms && nanosleep(&delay, NULL))) {
		err(1, "wait for the start");
	}
}

static struct timing slowest(const struct moments *ranks, int count) {
	struct moments all = ranks[0];
	for (const struct moments *m = ranks; m < ranks + count; m++) {
		all.began = m->began < all.began ? m->began : all.began;
		all.stalled = m->stalled > all.stalled ? m->stalled : all.stalled;
		all.ended = m->ended > all.ended ? m->ended : all.ended;
	}
	return (struct timing){all.stalled - all.began, all.ended - all.began};
}

struct timing run_ranks(const struct job *job, double (*rank)(const struct job *, int)) {
	struct moments *moments = shared_memory((size_t)job->ranks * sizeof *moments);
	int gate[2];
	if (pipe(gate)) {
		err(1, "pipe");
	}
	for (int id = 0; id < job->ranks; id++) {
		pid_t child = fork();
		if (child < 0) {
			err(1, "fork");
		}
		if (child == 0) {
			await_start(gate, id * job->apart_ms);
			moments[id].began = now();
			moments[id].stalled = rank(job, id);
			moments[id].ended = now();
			exit(0);
		}
	}
	if (close(gate[0]) || close(gate[1])) {
		err(1, "close");
	}
	for (int left = job->ranks; left > 0; left--) {
		int status;
		if (wait(&status) < 0) {
			err(1, "wait");
		}
		if (status) {
			errx(1, "a rank ended with wait status %#x", (unsigned)status);
		}
	}
	return slowest(moments, job->ranks);
}
