// "scenarios NAME" runs one scenario in the current directory. Each checks its
// own files, and holds on any filesystem, with libcrfs.so or without.
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/sendfile.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

// One write of BLOCK bytes is enough for a descriptor to get a ring.
enum { BLOCK = 128 << 10, SMALL = 1000, THREADS = 4 };

#define CHECK(holds) ((holds) ? (void)0 : fail(__LINE__, #holds))

static _Noreturn void fail(int line, const char *what) {
	dprintf(STDERR_FILENO, "scenarios.c:%d: %s does not hold (errno %d)\n", line, what, errno);
	_exit(1);
}

// Every byte depends on its place and on a seed, so none can move unnoticed.
static unsigned char byte_at(int seed, off_t at) { return (unsigned char)(((uint64_t)at + (uint64_t)seed * 1000003) * 0x9e3779b97f4a7c15 >> 56); }

static unsigned char *pattern(int seed, off_t at, size_t length) {
	static _Thread_local unsigned char bytes[BLOCK];
	for (size_t i = 0; i < length; i++) {
		bytes[i] = byte_at(seed, at + (off_t)i);
	}
	return bytes;
}

static bool matches(const void *bytes, int seed, off_t at, size_t length) { return memcmp(bytes, pattern(seed, at, length), length) == 0; }

static void put(int fd, int seed, size_t length) { CHECK(write(fd, pattern(seed, lseek(fd, 0, SEEK_CUR), length), length) == (ssize_t)length); }

static void put_at(int fd, int seed, off_t at, size_t length) { CHECK(pwrite(fd, pattern(seed, at, length), length, at) == (ssize_t)length); }

static int create(const char *name) {
	int fd = open(name, O_RDWR | O_CREAT | O_TRUNC, 0644);
	CHECK(fd >= 0);
	return fd;
}

// begin returns a file that has a ring, with bytes waiting in it.
static int begin(const char *name, int seed) {
	int fd = create(name);
	put(fd, seed, BLOCK);
	put(fd, seed, SMALL);
	return fd;
}

enum { BEGUN = BLOCK + SMALL };

static void expect_at(int fd, int seed, off_t at, size_t length) {
	static _Thread_local unsigned char got[BLOCK];
	CHECK(pread(fd, got, length, at) == (ssize_t)length && matches(got, seed, at, length));
}

static off_t size_of(int fd) {
	struct stat s;
	CHECK(fstat(fd, &s) == 0);
	return s.st_size;
}

static void expect(const char *name, int seed, off_t size) {
	int fd = open(name, O_RDONLY);
	CHECK(size_of(fd) == size);
	for (off_t at = 0; at < size; at += BLOCK) {
		expect_at(fd, seed, at, (size_t)(size - at < BLOCK ? size - at : BLOCK));
	}
	CHECK(close(fd) == 0);
}

static void reap(pid_t child) {
	int status = -1;
	CHECK(child > 0 && waitpid(child, &status, 0) == child && status == 0);
}

static void in_threads(void *(*work)(void *)) {
	pthread_t threads[THREADS];
	int numbers[THREADS];
	for (int i = 0; i < THREADS; i++) {
		numbers[i] = i;
		CHECK(pthread_create(&threads[i], NULL, work, &numbers[i]) == 0);
	}
	for (int i = 0; i < THREADS; i++) {
		CHECK(pthread_join(threads[i], NULL) == 0);
	}
}

static void every_call(void) {
	int fd = begin("f", 1);
	off_t at = BEGUN;
	for (int round = 0; round < 120; round++, at += BLOCK - 1) { // several times around the ring
		unsigned char *bytes = pattern(1, at, BLOCK - 1);
		struct iovec parts[] = {{bytes, 7}, {NULL, 0}, {bytes + 7, BLOCK - 8}};
		CHECK(lseek(fd, at, SEEK_SET) == at);
		int call = round % 6;
		errno = EDOM;
		ssize_t wrote = call == 0   ? write(fd, bytes, BLOCK - 1)
		                : call == 1 ? writev(fd, parts, 3)
		                : call == 2 ? pwritev2(fd, parts, 3, -1, 0)
		                : call == 3 ? pwrite64(fd, bytes, BLOCK - 1, at)
		                : call == 4 ? pwritev(fd, parts, 3, at)
		                            : pwritev64v2(fd, parts, 3, at, 0);
		CHECK(wrote == BLOCK - 1 && errno == EDOM && lseek(fd, 0, SEEK_CUR) == (call < 3 ? at + wrote : at));
	}
	CHECK(write(fd, "", 0) == 0);
	CHECK(pwrite(fd, "x", 1, -1) == -1 && errno == EINVAL);
	CHECK(pwrite(fd, "x", 1, INT64_MAX) == -1 && errno == EINVAL);
	CHECK(close(fd) == 0);
	CHECK(write(fd, pattern(1, 0, BLOCK), BLOCK) == -1 && errno == EBADF);
	CHECK(open("f", O_RDONLY) == fd && write(fd, pattern(1, 0, BLOCK), BLOCK) == -1 && errno == EBADF);
	expect("f", 1, at);
}

static void with_dup(void) {
	int fd = begin("f", 1), twin = dup(fd);
	put(twin, 1, BLOCK);
	for (int i = 0; i < 100; i++) {
		put(i % 2 ? fd : twin, 1, SMALL);
	}
	CHECK(close(fd) == 0);
	put(twin, 1, BLOCK);
	expect("f", 1, BEGUN + 2 * BLOCK + 100 * SMALL);
}

static void with_dup2(void) {
	int a = begin("a", 1), b = begin("b", 2), c = begin("c", 3);
	CHECK(dup2(a, a) == a && dup2(-1, a) == -1 && errno == EBADF);
	put(a, 1, BLOCK);
	CHECK(dup2(b, a) == a);
	put(a, 2, SMALL);
	put(a, 2, BLOCK);
	CHECK(dup3(c, a, 0) == a);
	put(a, 3, BLOCK);
	CHECK(syscall(SYS_dup3, b, a, 0) == a);
	put(a, 2, SMALL);
	expect("a", 1, BEGUN + BLOCK);
	expect("b", 2, BEGUN + BLOCK + 2 * SMALL);
	expect("c", 3, BEGUN + BLOCK);
}

static void with_fork(void) {
	int fd = begin("f", 1), shared = begin("shared", 2);
	pid_t child = fork();
	for (off_t i = child == 0; i < 40; i += 2) {
		put_at(shared, 2, i * BLOCK, BLOCK);
	}
	if (child == 0) {
		put(fd, 1, SMALL);
		put(fd, 1, BLOCK);
		_exit(0);
	}
	reap(child);
	put(fd, 1, BLOCK);
	expect("f", 1, 2 * BEGUN + BLOCK);
	expect("shared", 2, 40 * BLOCK);
}

// NOLINTBEGIN(clang-analyzer-security.insecureAPI.vfork,clang-analyzer-unix.Vfork): programs do this
static void with_vfork(void) {
	int a = begin("a", 1), b = begin("b", 2);
	pid_t child = vfork();
	if (child == 0) {
		put(a, 1, SMALL);
		CHECK(dup2(b, a) == a);
		put(a, 2, BLOCK); // it must not leave the parent a ring for the wrong file
		_exit(0);
	}
	reap(child);
	put(a, 1, BLOCK);
	expect("a", 1, 2 * BEGUN);
	expect("b", 2, BEGUN + BLOCK);
}
// NOLINTEND(clang-analyzer-security.insecureAPI.vfork,clang-analyzer-unix.Vfork)

enum { INHERITED = 100 };

static void with_exec(void) {
	CHECK(dup2(create("f"), INHERITED) == INHERITED);
	put(INHERITED, 9, BLOCK);
	execl("/proc/self/exe", "scenarios", "after-exec", NULL);
	CHECK(false);
}

static void after_exec(void) {
	put_at(INHERITED, 1, 0, BLOCK); // over what the old ring holds
	put(INHERITED, 1, BLOCK);
	expect("f", 1, 2 * BLOCK);
}

static int raw_close(int fd) { return (int)syscall(SYS_close, fd); }

static int range_close(int fd) { return (int)syscall(SYS_close_range, fd, fd, 0); }

static void reuse_after(int (*closer)(int)) {
	int fd = begin("a", 1), ends[2];
	CHECK(closer(fd) == 0 && create("b") == fd);
	put(fd, 2, SMALL);
	put(fd, 2, BLOCK);
	CHECK(closer(fd) == 0 && socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0 && ends[0] == fd);
	char got = 0;
	CHECK(write(fd, "x", 1) == 1 && read(ends[1], &got, 1) == 1 && got == 'x');
	expect("a", 1, BEGUN);
	expect("b", 2, BEGUN);
}

static void with_close_range(void) { reuse_after(range_close); }

static void with_raw_close(void) { reuse_after(raw_close); }

// A number is free again before the mount has heard of its close.
static int (*racing_closer)(int);
static int closing;

static void *close_it(void *unused) {
	CHECK(racing_closer(closing) == 0);
	return unused;
}

static void reuse_during(int (*closer)(int)) {
	racing_closer = closer;
	int memory = memfd_create("other", 0);
	for (int round = 0; round < 10; round++) {
		closing = begin("f", round);
		for (int i = 0; i < 6; i++) {
			put(closing, round, BLOCK); // the mount takes these first
		}
		pthread_t thread;
		CHECK(pthread_create(&thread, NULL, close_it, NULL) == 0);
		while (fcntl(closing, F_GETFD) >= 0) {
			sched_yield();
		}
		CHECK(dup(memory) == closing);
		put_at(closing, -round, 0, SMALL);
		expect_at(memory, -round, 0, SMALL);
		CHECK(pthread_join(thread, NULL) == 0 && close(closing) == 0);
		expect("f", round, BEGUN + 6 * BLOCK);
		CHECK(unlink("f") == 0);
	}
}

static void racing_close(void) { reuse_during(close); }

static void racing_raw_close(void) { reuse_during(raw_close); }

enum { RECORD = 4096, RECORDS = 500 };

static int common;

static void put_record(int writer, int number) {
	int record[RECORD / sizeof(int)];
	for (size_t i = 0; i < RECORD / sizeof(int); i++) {
		record[i] = number * THREADS + writer;
	}
	CHECK(write(common, record, RECORD) == RECORD);
}

// Each writer's records must be whole, in order, and all there.
static void expect_records(const int counts[THREADS]) {
	int record[RECORD / sizeof(int)], next[THREADS] = {0};
	for (off_t at = BEGUN, size = size_of(common); at < size; at += RECORD) {
		CHECK(pread(common, record, RECORD, at) == RECORD && memcmp(record, record + 1, RECORD - sizeof(int)) == 0);
		CHECK(record[0] >= 0 && record[0] / THREADS == next[record[0] % THREADS]++);
	}
	CHECK(memcmp(next, counts, sizeof next) == 0);
}

static void *put_records(void *writer) {
	for (int i = 0; i < RECORDS; i++) {
		put_record(*(int *)writer, i);
	}
	return NULL;
}

static void threads_on_one_file(void) {
	common = begin("f", 1);
	in_threads(put_records);
	expect_records((int[]){RECORDS, RECORDS, RECORDS, RECORDS});
}

static void *put_files(void *writer) {
	for (int round = 0; round < 10; round++) {
		int seed = *(int *)writer * 10 + round;
		char name[] = {(char)('A' + seed), 0};
		int fd = begin(name, seed);
		for (int i = 0; i < 100; i++) {
			put(fd, seed, SMALL);
		}
		CHECK(close(fd) == 0);
		expect(name, seed, BEGUN + 100 * SMALL);
	}
	return NULL;
}

static void threads_on_their_own_files(void) { in_threads(put_files); }

static atomic_int handled;

static void put_from_handler(int signal) {
	(void)signal;
	int saved = errno;
	if (handled < RECORDS) {
		put_record(1, handled++);
	}
	errno = saved;
}

static void signal_handlers(void) {
	common = begin("f", 1);
	CHECK(sigaction(SIGALRM, &(struct sigaction){.sa_handler = put_from_handler}, NULL) == 0);
	CHECK(setitimer(ITIMER_REAL, &(struct itimerval){{0, 100}, {0, 100}}, NULL) == 0);
	int count = 0;
	while (count < RECORDS || (handled < 50 && count < 20 * RECORDS)) {
		put_record(0, count++);
	}
	CHECK(signal(SIGALRM, SIG_IGN) != SIG_ERR && handled > 0);
	expect_records((int[]){count, handled, 0, 0});
}

static atomic_int rewrites;

static void *rewrite_for_ever(void *unused) {
	for (;; rewrites++) {
		put_at(common, 1, 0, BLOCK);
	}
	return unused;
}

static void cancelled_thread(void) {
	common = begin("f", 1);
	pthread_t thread;
	CHECK(pthread_create(&thread, NULL, rewrite_for_ever, NULL) == 0);
	while (rewrites < 3) {
		sched_yield();
	}
	void *result = NULL;
	CHECK(pthread_cancel(thread) == 0 && pthread_join(thread, &result) == 0 && result != NULL);
	put(common, 1, BLOCK);
	expect("f", 1, BEGUN + BLOCK);
}

static void looks_between_writes(void) {
	int fd = begin("f", 1), other = open("f", O_WRONLY);
	for (off_t round = 0, size = BEGUN + SMALL; round < 200; round++, size += SMALL) {
		put(fd, 1, SMALL);
		struct stat s;
		switch (round % 5) {
		case 0:
			CHECK(size_of(fd) == size);
			break;
		case 1:
			CHECK(stat("f", &s) == 0 && s.st_size == size);
			break;
		case 2:
			CHECK(lseek(fd, 0, SEEK_END) == size);
			break;
		case 3:
			CHECK(lseek(other, 0, SEEK_END) == size);
			break;
		default:
			expect_at(fd, 1, size - SMALL, SMALL);
		}
	}
	CHECK(ftruncate(fd, SMALL) == 0 && lseek(fd, 0, SEEK_END) == SMALL);
	put(fd, 1, BLOCK);
	expect("f", 1, BEGUN);
}

static void expect_mapping(int fd, const unsigned char *memory) {
	CHECK(memory != MAP_FAILED && matches(memory + BLOCK, 1, BLOCK, SMALL) && matches(memory, 1, 0, BLOCK));
	for (int seed = 2; seed < 5; seed++) {
		put_at(fd, seed, 0, BLOCK);
		CHECK(matches(memory, seed, 0, BLOCK));
	}
}

static void mappings(void) {
	int fd = begin("f", 1), writer = begin("g", 1);
	expect_mapping(fd, mmap(NULL, BEGUN, PROT_READ, MAP_SHARED, fd, 0));
	expect_mapping(writer, mmap(NULL, BEGUN, PROT_READ, MAP_SHARED, open("g", O_RDONLY), 0));
}

static void raw_mapping(void) {
	int fd = begin("f", 1);
	CHECK(size_of(fd) == BEGUN);
	// NOLINTNEXTLINE(performance-no-int-to-ptr): the kernel returns an address
	expect_mapping(fd, (void *)syscall(SYS_mmap, NULL, BEGUN, PROT_READ, MAP_SHARED, fd, 0));
}

static void kernel_copies(void) {
	int ends[2];
	unsigned char got[SMALL];
	CHECK(pipe(ends) == 0);
	CHECK(sendfile(ends[1], begin("a", 1), &(off_t){BLOCK}, SMALL) == SMALL && read(ends[0], got, SMALL) == SMALL && matches(got, 1, BLOCK, SMALL));
	CHECK(splice(begin("b", 2), &(off_t){BLOCK}, ends[1], NULL, SMALL, 0) == SMALL && read(ends[0], got, SMALL) == SMALL && matches(got, 2, BLOCK, SMALL));
	int to = create("copy");
	CHECK(copy_file_range(begin("c", 3), &(off_t){BLOCK}, to, &(off_t){BLOCK}, SMALL, 0) == SMALL);
	expect_at(to, 3, BLOCK, SMALL);
}

static void appends(void) {
	int a = begin("a", 1), b = begin("b", 2);
	CHECK(fcntl(dup(a), F_SETFL, O_APPEND) == 0 && lseek(a, 0, SEEK_SET) == 0 && write(a, pattern(1, BEGUN, BLOCK), BLOCK) == BLOCK);
	put(b, 2, SMALL);
	CHECK(write(open("b", O_WRONLY | O_APPEND), pattern(2, BEGUN + SMALL, BLOCK), BLOCK) == BLOCK);
	expect("a", 1, BEGUN + BLOCK);
	expect("b", 2, 2 * BEGUN);
}

static void append_flag(void) {
	struct iovec part = {.iov_len = SMALL};
	int fd = begin("f", 1);
	part.iov_base = pattern(1, BEGUN, SMALL);
	CHECK(pwritev2(fd, &part, 1, 0, RWF_APPEND) == SMALL);
	expect("f", 1, BEGUN + SMALL);
}

static void lock_from_the_end(void) {
	int fd = begin("f", 1);
	struct flock lock = {.l_type = F_WRLCK, .l_whence = SEEK_END}, found = {.l_type = F_WRLCK};
	CHECK(fcntl(fd, F_SETLK, &lock) == 0 && fcntl(fd, F_OFD_GETLK, &found) == 0 && found.l_start == BEGUN);
}

// Writers pass a turn around by pipes, which the mount knows nothing of. In each
// turn all that is left of the last one is a prefix, so every order shows.
enum { TURNS = 90, TURN_IN = 101, TURN_OUT = 102 };

static void take_turns(void) {
	int fd = open("f", O_WRONLY), turn = 0;
	put_at(fd, 0, BLOCK, BLOCK);
	while (turn < TURNS && read(TURN_IN, &turn, sizeof turn) == sizeof turn) {
		if (turn < TURNS) {
			put_at(fd, turn, turn * SMALL, (size_t)(TURNS - turn) * SMALL);
		}
		CHECK(write(TURN_OUT, &(int){turn + 1}, sizeof turn) == sizeof turn);
	}
	CHECK(close(fd) == 0);
}

static void overwrites_in_turn(void) {
	enum { WRITERS = 3 };
	int pipes[WRITERS][2];
	pid_t writers[WRITERS];
	CHECK(mknod("f", S_IFREG | 0644, 0) == 0);
	for (int i = 0; i < WRITERS; i++) {
		CHECK(pipe(pipes[i]) == 0);
	}
	for (int i = 0; i < WRITERS; i++) {
		writers[i] = fork();
		if (writers[i] == 0) {
			CHECK(dup2(pipes[i][0], TURN_IN) >= 0 && dup2(pipes[(i + WRITERS - 1) % WRITERS][1], TURN_OUT) >= 0);
			CHECK(i < WRITERS - 1 || unsetenv("LD_PRELOAD") == 0);
			execl("/proc/self/exe", "scenarios", "take-turns", NULL);
			CHECK(false);
		}
	}
	CHECK(write(pipes[0][1], &(int){0}, sizeof(int)) == sizeof(int));
	for (int i = 0; i < WRITERS; i++) {
		reap(writers[i]);
	}
	int fd = open("f", O_RDONLY);
	for (int turn = 0; turn < TURNS; turn++) {
		expect_at(fd, turn, turn * SMALL, SMALL);
	}
}

// Two of these run at once, and add one to a count each time that they hold the lock.
static void count_under_a_lock(void) {
	int fd = open("count", O_RDWR | O_CREAT, 0644);
	put_at(fd, 1, BLOCK, BLOCK);
	for (int i = 0; i < 100; i++) {
		unsigned char count = 0;
		CHECK(fcntl(fd, F_SETLKW, &(struct flock){.l_type = F_WRLCK}) == 0 && pread(fd, &count, 1, 0) == 1);
		count++;
		CHECK(pwrite(fd, &count, 1, 0) == 1 && fcntl(fd, F_SETLK, &(struct flock){.l_type = F_UNLCK}) == 0);
	}
	CHECK(close(fd) == 0);
}

static void many_files(void) {
	enum { FILES = 40 };
	int fds[FILES];
	for (int i = 0; i < FILES; i++) {
		fds[i] = begin((char[]){(char)('A' + i), 0}, i);
	}
	for (int i = 0; i < FILES; i++) {
		CHECK(close(fds[i]) == 0);
		expect((char[]){(char)('A' + i), 0}, i, BEGUN);
	}
	CHECK(close(begin("last", 1)) == 0); // the rings are free again
}

static void small_files(void) {
	for (int i = 0; i < 100; i++) {
		int fd = create("f");
		put(fd, i, SMALL);
		CHECK(close(fd) == 0);
	}
	expect("f", 99, SMALL);
}

static void size_limit(void) {
	CHECK(signal(SIGXFSZ, SIG_IGN) != SIG_ERR && setrlimit(RLIMIT_FSIZE, &(struct rlimit){BEGUN, BEGUN}) == 0);
	CHECK(write(begin("f", 1), pattern(1, 0, BLOCK), BLOCK) == -1 && errno == EFBIG);
	expect("f", 1, BEGUN);
}

static void streams(void) {
	for (int round = 0; round < 2; round++) {
		FILE *stream = round ? fdopen(create("f"), "w") : fopen("f", "w");
		CHECK(stream != NULL);
		for (off_t at = 0; at < 2000 * SMALL; at += SMALL) {
			CHECK(fwrite(pattern(round, at, SMALL), SMALL, 1, stream) == 1);
		}
		CHECK(fflush(stream) == 0 && size_of(fileno(stream)) == 2000 * SMALL);
		CHECK(fwrite(pattern(round, 2000 * SMALL, SMALL), SMALL, 1, stream) == 1 && fclose(stream) == 0);
		expect("f", round, 2001 * SMALL);
	}
	FILE *stream = fopen("missing/f", "w");
	CHECK(stream == NULL && errno == ENOENT);
	CHECK(fputs("flushed at exit", fopen("unclosed", "w")) >= 0);
}

static void one_file(void) {
	char name[] = "fileXXXXXX";
	int fd = mkstemp(name);
	for (int i = 0; i < 24; i++) {
		put(fd, 1, BLOCK);
	}
	CHECK(close(fd) == 0);
	expect(name, 1, 24 * BLOCK);
}

static const struct scenario {
	const char *name;
	void (*run)(void);
} scenarios[] = {
        {"every-call", every_call},
        {"dup", with_dup},
        {"dup2", with_dup2},
        {"fork", with_fork},
        {"vfork", with_vfork},
        {"exec", with_exec},
        {"after-exec", after_exec},
        {"close-range", with_close_range},
        {"raw-close", with_raw_close},
        {"racing-close", racing_close},
        {"racing-raw-close", racing_raw_close},
        {"threads-on-one-file", threads_on_one_file},
        {"threads-on-their-own-files", threads_on_their_own_files},
        {"signal-handlers", signal_handlers},
        {"cancelled-thread", cancelled_thread},
        {"looks-between-writes", looks_between_writes},
        {"mappings", mappings},
        {"raw-mapping", raw_mapping},
        {"kernel-copies", kernel_copies},
        {"appends", appends},
        {"append-flag", append_flag},
        {"lock-from-the-end", lock_from_the_end},
        {"take-turns", take_turns},
        {"overwrites-in-turn", overwrites_in_turn},
        {"count-under-a-lock", count_under_a_lock},
        {"many-files", many_files},
        {"small-files", small_files},
        {"size-limit", size_limit},
        {"streams", streams},
        {"one-file", one_file},
};

int main(int count, char **args) {
	CHECK(count == 2);
	for (size_t i = 0; i < sizeof scenarios / sizeof *scenarios; i++) {
		if (strcmp(args[1], scenarios[i].name) == 0) {
			scenarios[i].run();
			return 0;
		}
	}
	fail(__LINE__, "that the scenario exists");
}
