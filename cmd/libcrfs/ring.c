// The producer's end of the rings.
#include "libcrfs.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

// The protocol. internal/mount/ring/layout.go is its other half.
enum {
	PROTOCOL = 1,
	HEADER_BYTES = 4096,
	DATA_BYTES = 2 << 20,
	MAX_RECORD_BYTES = 256 << 10,
	MAX_RINGS = 16,
	CRFS_BLOCK_BYTES = 1 << 20,
};

// "crfs doctor" reads this from the file.
EXPORT const uint32_t crfs_protocol = PROTOCOL;

#define REVOKED (UINT64_C(1) << 63)
#define ASLEEP (UINT64_C(1) << 62)
#define POSITION (ASLEEP - 1)

struct shared {
	_Atomic uint64_t head;
	_Alignas(128) _Atomic uint64_t tail;
	_Alignas(128) _Atomic uint64_t token;
	_Alignas(HEADER_BYTES) unsigned char data[DATA_BYTES];
};

struct record {
	_Alignas(32) int64_t offset;
	int64_t time;
	uint64_t length;
};

struct binding {
	uint32_t protocol;
	int32_t memfd;
	uint64_t token;
	int64_t time;
};

#define IOC_BIND _IOWR(0xcf, 0x71, struct binding)
#define IOC_WAKE _IO(0xcf, 0x72)
#define IOC_DRAIN _IO(0xcf, 0x73)
#define IOC_FORBID _IO(0xcf, 0x74)

// A descriptor is examined once it has been written this much, counting one for
// each write and each page. So no wrapper of open is needed, and a small
// file never pays for a ring. Tests lower it, to send every write through one.
#ifndef EXAMINE_AT
#define EXAMINE_AT 32
#endif

enum {
	MAX_FDS = 1 << 16,
	AFTER_REFUSAL = 8 * (1 - EXAMINE_AT),
	PAGE_BYTES = 4096,
};

struct descriptor {
	atomic_bool busy; // only ever tried, so a signal handler cannot deadlock on it
	atomic_bool replaced;
	_Atomic uint8_t ring; // its index plus one, or 0
	_Atomic int16_t written;
};

// A mount's device number passes to its successor, but its id does not.
struct identity {
	uint64_t mount, device, inode;
};

struct ring {
	_Atomic int user; // the descriptor plus one, or 0; its lock guards the rest
	struct shared *_Atomic shared;
	uint64_t known_tail;
	struct identity file;
};

// The kernel wipes this in a child of fork, which so starts with no rings.
struct process {
	pid_t pid; // tells a child of vfork, which shares the memory but not the descriptors
	struct ring rings[MAX_RINGS];
	struct descriptor descriptors[MAX_FDS];
};

static struct process *self;

static void note_pid(void) { self->pid = getpid(); }

void ring_start(void) {
	struct process *memory = mmap(NULL, sizeof *memory, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	if (memory != MAP_FAILED && madvise(memory, sizeof *memory, MADV_WIPEONFORK) == 0) {
		self = memory;
		note_pid();
		pthread_atfork(NULL, NULL, note_pid);
	}
}

static struct descriptor *descriptor(int fd) { return self && fd >= 0 && fd < MAX_FDS ? &self->descriptors[fd] : NULL; }

static bool try_lock(struct descriptor *d) { return !atomic_exchange_explicit(&d->busy, true, memory_order_acquire); }

static void unlock(struct descriptor *d) { atomic_store_explicit(&d->busy, false, memory_order_release); }

static void set_written(struct descriptor *d, int written) { atomic_store_explicit(&d->written, (int16_t)written, memory_order_relaxed); }

static int64_t now(void) {
	struct timespec t;
	clock_gettime(CLOCK_MONOTONIC, &t);
	return t.tv_sec * INT64_C(1000000000) + t.tv_nsec;
}

static size_t least(size_t a, size_t b) { return a < b ? a : b; }

// identify fails for what cannot be a file on crfs.
static bool identify(int fd, struct identity *file) {
	enum { UNIQUE_MOUNT_ID = 0x4000 }; // since Linux 6.8
	struct statx s;
	if (syscall(SYS_statx, fd, "", AT_EMPTY_PATH | AT_STATX_DONT_SYNC, STATX_TYPE | STATX_INO | UNIQUE_MOUNT_ID, &s) != 0) {
		return false;
	}
	*file = (struct identity){.device = s.stx_dev_minor, .inode = s.stx_ino};
	// This is stx_mnt_id, which the headers that releases are built with do not name.
	memcpy(&file->mount, (const char *)&s + offsetof(struct statx, stx_dev_minor) + sizeof s.stx_dev_minor, sizeof file->mount);
	return S_ISREG(s.stx_mode) && s.stx_dev_major == 0 && s.stx_blksize == CRFS_BLOCK_BYTES;
}

bool may_be_crfs(int fd) { return identify(fd, &(struct identity){0}); }

bool ring_wants(int fd, size_t bytes) {
	struct descriptor *d = descriptor(fd);
	if (!d) {
		return false;
	}
	if (atomic_load_explicit(&d->ring, memory_order_relaxed)) {
		return true;
	}
	int written = atomic_load_explicit(&d->written, memory_order_relaxed) + 1 + (int)least(bytes / PAGE_BYTES, EXAMINE_AT);
	set_written(d, written < EXAMINE_AT ? written : 0);
	return written >= EXAMINE_AT;
}

static bool is_revoked(struct shared *shared) { return atomic_load_explicit(&shared->head, memory_order_acquire) & REVOKED; }

static void detach(struct descriptor *d) {
	int index = atomic_exchange(&d->ring, 0);
	if (index) {
		atomic_store(&self->rings[index - 1].user, 0);
	}
}

// take_ring returns a ring for fd, which is locked, or NULL.
static struct ring *take_ring(int fd) {
	for (int i = 0; i < MAX_RINGS; i++) {
		struct ring *r = &self->rings[i];
		struct descriptor *other = descriptor(atomic_load(&r->user) - 1);
		if (other && try_lock(other)) {
			if (atomic_load(&other->ring) == i + 1 && is_revoked(r->shared)) {
				detach(other);
			}
			unlock(other);
		}
		int nobody = 0;
		if (atomic_compare_exchange_strong(&r->user, &nobody, fd + 1)) {
			return r;
		}
	}
	return NULL;
}

static void unmap(struct ring *r) {
	if (r->shared) {
		munmap(r->shared, sizeof *r->shared);
		r->shared = NULL;
	}
}

// create returns a descriptor of new memory for the ring, or -1.
static int create(struct ring *r) {
	int memfd = memfd_create("crfs-ring", MFD_CLOEXEC | MFD_ALLOW_SEALING);
	if (memfd < 0) {
		return -1;
	}
	if (ftruncate(memfd, sizeof *r->shared) == 0 && syscall(SYS_fcntl, memfd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) == 0) {
		void *memory = mmap(NULL, sizeof *r->shared, PROT_READ | PROT_WRITE, MAP_SHARED, memfd, 0);
		r->shared = memory == MAP_FAILED ? NULL : memory;
	}
	if (r->shared && madvise(r->shared, sizeof *r->shared, MADV_DONTFORK) == 0) {
		return memfd;
	}
	unmap(r);
	syscall(SYS_close, memfd);
	return -1;
}

static bool request_binding(int fd, int memfd, uint64_t token) {
	struct binding binding = {.protocol = PROTOCOL, .memfd = memfd, .token = token};
	int64_t before = now();
	if (ioctl(fd, IOC_BIND, &binding) != 0) {
		return false;
	}
	// Times order the writes of several processes, so all must share one clock.
	if (before < binding.time && binding.time < now()) {
		return true;
	}
	ioctl(fd, IOC_FORBID); // or the mount would keep the ring until the file is closed
	errno = ETIME;
	return false;
}

static bool bind_ring(int fd, struct ring *r) {
	if (r->shared) {
		if (request_binding(fd, -1, atomic_load(&r->shared->token))) {
			return true;
		}
		if (errno != ENOKEY) { // else the mount has let it go, or is another mount
			return false;
		}
		unmap(r);
	}
	int memfd = create(r);
	if (memfd < 0) {
		return false;
	}
	bool bound = request_binding(fd, memfd, 0);
	syscall(SYS_close, memfd);
	return bound;
}

// is_plain reports whether the kernel would do no more for a write than pass it on.
static bool is_plain(int fd) {
	long flags = syscall(SYS_fcntl, fd, F_GETFL);
	struct rlimit size;
	return flags >= 0 && (flags & O_ACCMODE) != O_RDONLY && !(flags & (O_APPEND | O_DSYNC)) && getrlimit(RLIMIT_FSIZE, &size) == 0 &&
	       size.rlim_cur == RLIM_INFINITY;
}

// ring_of returns the ring of a descriptor, which is locked, or NULL.
//
// A revocation comes too late to show that fd is another file by now: the kernel
// frees the number before it tells the mount of a close, and the mount may be
// dead. So each write asks the kernel.
static struct ring *ring_of(int fd, struct descriptor *d, size_t bytes) {
	struct identity file;
	bool eligible = identify(fd, &file);
	int index = atomic_load_explicit(&d->ring, memory_order_relaxed);
	if (index) {
		struct ring *r = &self->rings[index - 1];
		if (eligible && memcmp(&file, &r->file, sizeof file) == 0 && !is_revoked(r->shared)) {
			return r;
		}
		detach(d);
		eligible = eligible && ring_wants(fd, bytes);
	}
	if (!eligible || getpid() != self->pid) {
		return NULL;
	}
	struct ring *r = is_plain(fd) ? take_ring(fd) : NULL;
	if (r && bind_ring(fd, r)) {
		r->known_tail = 0;
		r->file = file;
		atomic_store(&d->replaced, false);
		atomic_store(&d->ring, (uint8_t)(r - self->rings + 1));
		return r;
	}
	if (r) {
		atomic_store(&r->user, 0);
	}
	set_written(d, AFTER_REFUSAL);
	return NULL;
}

static size_t record_bytes(size_t length) { return (2 * sizeof(struct record) - 1 + length) / sizeof(struct record) * sizeof(struct record); }

// call_mount gives the ring up if the mount does not answer, so that the kernel
// reports that at every later write.
static bool call_mount(int fd, struct ring *r, unsigned long request) {
	if (ioctl(fd, request) == 0) {
		return true;
	}
	atomic_fetch_or(&r->shared->head, REVOKED);
	return false;
}

// make_room waits in the kernel, so a mount that dies ends the wait, and so does a fatal signal.
static bool make_room(int fd, struct ring *r, uint64_t end) {
	for (int tries = 0; end - r->known_tail > DATA_BYTES; tries++) {
		if (tries > 0 && (tries > 1 || !call_mount(fd, r, IOC_DRAIN))) {
			return false;
		}
		r->known_tail = atomic_load_explicit(&r->shared->tail, memory_order_acquire);
	}
	return true;
}

// append returns how many bytes the mount has taken charge of.
static size_t append(int fd, struct ring *r, const unsigned char *bytes, size_t length, off_t offset) {
	struct shared *shared = r->shared;
	size_t done = 0;
	while (done < length) {
		uint64_t head = atomic_load_explicit(&shared->head, memory_order_relaxed);
		uint64_t start = head & POSITION;
		size_t at = start % DATA_BYTES;
		size_t piece = least(least(length - done, MAX_RECORD_BYTES), DATA_BYTES - at - sizeof(struct record));
		uint64_t end = start + record_bytes(piece);
		if (head & REVOKED || !make_room(fd, r, end)) {
			break;
		}
		memcpy(shared->data + at + sizeof(struct record), bytes + done, piece);
		struct record record = {.offset = offset + (off_t)done, .time = now(), .length = piece};
		memcpy(shared->data + at, &record, sizeof record);
		while (!atomic_compare_exchange_weak(&shared->head, &head, end)) {
			if (head & REVOKED) {
				return done;
			}
		}
		if ((head & ASLEEP || start / (DATA_BYTES / 2) != end / (DATA_BYTES / 2)) && !call_mount(fd, r, IOC_WAKE)) {
			break;
		}
		done += piece;
	}
	return done;
}

// write_parts writes at an offset that is settled. What the ring does not take
// goes through the kernel, by calls that are no points of cancellation.
static ssize_t write_parts(int fd, struct descriptor *d, struct ring *r, const struct iovec *parts, int count, off_t offset) {
	ssize_t total = 0;
	for (int i = 0; i < count; i++) {
		const unsigned char *bytes = parts[i].iov_base;
		size_t done = append(fd, r, bytes, parts[i].iov_len, offset + total);
		size_t rest = parts[i].iov_len - done;
		total += (ssize_t)done;
		if (rest == 0) {
			continue;
		}
		errno = EBADF;
		ssize_t wrote = atomic_load(&d->replaced) ? -1 : syscall(SYS_pwrite64, fd, bytes + done, rest, offset + total);
		if (wrote < 0) {
			return total > 0 ? total : -1;
		}
		total += wrote;
		if ((size_t)wrote < rest) {
			break;
		}
	}
	return total;
}

// total_bytes returns 0 for a write that the kernel would refuse or shorten.
static size_t total_bytes(const struct iovec *parts, int count) {
	enum { MAX_BYTES = 0x7ffff000 };
	size_t total = 0;
	for (int i = 0; i < count; i++) {
		if (parts[i].iov_len > MAX_BYTES - total || (!parts[i].iov_base && parts[i].iov_len > 0)) {
			return 0;
		}
		total += parts[i].iov_len;
	}
	return total;
}

static bool write_locked(int fd, struct descriptor *d, const struct iovec *parts, int count, off_t offset, ssize_t *result) {
	off_t length = (off_t)total_bytes(parts, count);
	struct ring *r = length > 0 && offset <= INT64_MAX - length ? ring_of(fd, d, (size_t)length) : NULL;
	if (!r) {
		return false;
	}
	if (offset != AT_FILE_OFFSET) {
		*result = write_parts(fd, d, r, parts, count, offset);
		return true;
	}
	// This claims the range atomically and sends no request, and the offset stays
	// the kernel's, whoever else shares it.
	off_t end = lseek(fd, length, SEEK_CUR);
	if (end < length) {
		return false;
	}
	*result = write_parts(fd, d, r, parts, count, end - length);
	if (*result < length && !atomic_load(&d->replaced)) {
		int cause = errno;
		lseek(fd, (*result > 0 ? *result : 0) - length, SEEK_CUR);
		errno = cause;
	}
	return true;
}

bool ring_write(int fd, const struct iovec *parts, int count, off_t offset, ssize_t *result) {
	struct descriptor *d = descriptor(fd);
	pthread_testcancel();
	if (!d || !try_lock(d)) {
		return false;
	}
	int saved = errno;
	bool handled = write_locked(fd, d, parts, count, offset, result);
	unlock(d);
	if (!handled || *result >= 0) {
		errno = saved;
	}
	return handled;
}

void ring_forget(int fd) {
	struct descriptor *d = descriptor(fd);
	if (d && atomic_load(&d->written)) {
		set_written(d, 0);
	}
	if (d && atomic_load(&d->ring) && try_lock(d)) {
		detach(d);
		unlock(d);
	}
}

bool ring_hold(int fd) {
	enum { MAX_PAUSES = 1000 }; // the holder may be this very thread, beneath a signal handler
	struct descriptor *d = descriptor(fd);
	if (!d) {
		return false;
	}
	int saved = errno;
	bool held = try_lock(d);
	for (int pauses = 0; !held && pauses < MAX_PAUSES; pauses++) {
		syscall(SYS_nanosleep, &(struct timespec){.tv_nsec = 1000000}, NULL);
		held = try_lock(d);
	}
	errno = saved;
	int index = atomic_load(&d->ring);
	if (held) {
		detach(d);
	} else if (index) {
		atomic_store(&d->replaced, true);
	}
	return held;
}

void ring_release(int fd, bool held) {
	if (held) {
		unlock(descriptor(fd));
	}
}

void ring_forbid(int fd) {
	int saved = errno;
	// A file that is open only for reading already keeps all rings away.
	if (may_be_crfs(fd) && (syscall(SYS_fcntl, fd, F_GETFL) & O_ACCMODE) != O_RDONLY) {
		ioctl(fd, IOC_FORBID);
	}
	errno = saved;
}
