// The system calls that the library stands in front of.
#include "libcrfs.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <sys/syscall.h>
#include <unistd.h>

_Static_assert(sizeof(off_t) == sizeof(long) && sizeof(long) == 8, "the 64 variants are taken to be the same functions");

void (*next_function(const char *name))(void) {
	union {
		void *object;
		void (*function)(void);
	} found = {dlsym(RTLD_NEXT, name)};
	return found.function;
}

// These are null until start has run. An allocator or dlsym itself may call
// before that, so such calls go straight to the kernel.
static struct {
	__typeof__(write) *write;
	__typeof__(pwrite) *pwrite;
	__typeof__(writev) *writev;
	__typeof__(pwritev) *pwritev;
	__typeof__(pwritev2) *pwritev2;
	__typeof__(close) *close;
	__typeof__(dup2) *dup2;
	__typeof__(dup3) *dup3;
	__typeof__(fcntl) *fcntl;
	__typeof__(mmap) *mmap;
	__typeof__(sendfile) *sendfile;
	__typeof__(splice) *splice;
	__typeof__(copy_file_range) *copy_file_range;
} next;

#define FIND(name) (next.name = (__typeof__(next.name))next_function(#name))
#define NEXT(name, number, ...) (next.name ? next.name(__VA_ARGS__) : syscall(number, __VA_ARGS__))
#define ALIAS(name, of) EXPORT __typeof__(of)(name) __attribute__((alias(#of)))

__attribute__((constructor)) static void start(void) {
	int saved = errno;
	FIND(write), FIND(pwrite), FIND(writev), FIND(pwritev), FIND(pwritev2);
	FIND(close), FIND(dup2), FIND(dup3), FIND(fcntl);
	FIND(mmap), FIND(sendfile), FIND(splice), FIND(copy_file_range);
	ring_start();
	errno = saved;
}

static bool took(int fd, const void *bytes, size_t length, off_t offset, ssize_t *result) {
	return ring_wants(fd, length) && ring_write(fd, &(struct iovec){(void *)bytes, length}, 1, offset, result);
}

static bool took_parts(int fd, const struct iovec *parts, int count, off_t offset, ssize_t *result) {
	return parts && count > 0 && count <= IOV_MAX && ring_wants(fd, parts[count - 1].iov_len) && ring_write(fd, parts, count, offset, result);
}

EXPORT ssize_t write(int fd, const void *bytes, size_t length) {
	ssize_t result;
	return took(fd, bytes, length, AT_FILE_OFFSET, &result) ? result : NEXT(write, SYS_write, fd, bytes, length);
}

EXPORT ssize_t pwrite(int fd, const void *bytes, size_t length, off_t offset) {
	ssize_t result;
	return offset >= 0 && took(fd, bytes, length, offset, &result) ? result : NEXT(pwrite, SYS_pwrite64, fd, bytes, length, offset);
}

EXPORT ssize_t writev(int fd, const struct iovec *parts, int count) {
	ssize_t result;
	return took_parts(fd, parts, count, AT_FILE_OFFSET, &result) ? result : NEXT(writev, SYS_writev, fd, parts, count);
}

EXPORT ssize_t pwritev(int fd, const struct iovec *parts, int count, off_t offset) {
	ssize_t result;
	return offset >= 0 && took_parts(fd, parts, count, offset, &result) ? result : NEXT(pwritev, SYS_pwritev, fd, parts, count, offset);
}

EXPORT ssize_t pwritev2(int fd, const struct iovec *parts, int count, off_t offset, int flags) {
	ssize_t result;
	if (flags == 0 && offset >= AT_FILE_OFFSET && took_parts(fd, parts, count, offset, &result)) {
		return result;
	}
	if (flags & RWF_APPEND) { // the kernel takes the offset from its own idea of the size
		ring_forbid(fd);
	}
	return next.pwritev2 ? next.pwritev2(fd, parts, count, offset, flags) : syscall(SYS_pwritev2, fd, parts, count, offset, 0L, flags);
}

ALIAS(pwrite64, pwrite);
ALIAS(pwritev64, pwritev);
ALIAS(pwritev64v2, pwritev2);

EXPORT int close(int fd) {
	ring_forget(fd);
	return (int)NEXT(close, SYS_close, fd);
}

// These two put another file in place while a thread may be in the middle of a write.

EXPORT int dup3(int from, int fd, int flags) {
	bool held = ring_hold(fd);
	int result = (int)NEXT(dup3, SYS_dup3, from, fd, flags);
	ring_release(fd, held);
	return result;
}

EXPORT int dup2(int from, int fd) {
	if (!next.dup2) {
		return from != fd ? dup3(from, fd, 0) : fcntl(fd, F_GETFD) < 0 ? -1 : fd;
	}
	bool held = ring_hold(fd);
	int result = next.dup2(from, fd);
	ring_release(fd, held);
	return result;
}

static bool locks_from_the_end(int command, const struct flock *lock) {
	bool locks = command == F_GETLK || command == F_SETLK || command == F_SETLKW || command == F_OFD_GETLK || command == F_OFD_SETLK ||
	             command == F_OFD_SETLKW;
	return locks && lock && lock->l_whence == SEEK_END;
}

// O_APPEND can be turned on later, for every duplicate of the descriptor.
EXPORT int fcntl(int fd, int command, ...) {
	va_list rest;
	va_start(rest, command);
	void *argument = va_arg(rest, void *);
	va_end(rest);
	if (locks_from_the_end(command, argument)) {
		ring_forbid(fd);
	}
	int result = (int)NEXT(fcntl, SYS_fcntl, fd, command, argument);
	if (result == 0 && command == F_SETFL && (long)argument & O_APPEND) {
		ring_forbid(fd);
	}
	return result;
}

ALIAS(fcntl64, fcntl);

// For these the kernel goes by its own idea of the file's size, and sends no
// request. A mapping of bytes that are still in a ring would raise SIGBUS.

EXPORT void *mmap(void *address, size_t length, int protection, int flags, int fd, off_t offset) {
	if (!(flags & MAP_ANONYMOUS)) {
		ring_forbid(fd);
	}
	// NOLINTNEXTLINE(performance-no-int-to-ptr): the kernel returns an address
	return next.mmap ? next.mmap(address, length, protection, flags, fd, offset) : (void *)syscall(SYS_mmap, address, length, protection, flags, fd, offset);
}

EXPORT ssize_t sendfile(int to, int from, off_t *offset, size_t length) {
	ring_forbid(from);
	return NEXT(sendfile, SYS_sendfile, to, from, offset, length);
}

EXPORT ssize_t splice(int from, off_t *from_offset, int to, off_t *to_offset, size_t length, unsigned flags) {
	ring_forbid(from);
	return NEXT(splice, SYS_splice, from, from_offset, to, to_offset, length, flags);
}

EXPORT ssize_t copy_file_range(int from, off_t *from_offset, int to, off_t *to_offset, size_t length, unsigned flags) {
	ring_forbid(from);
	return NEXT(copy_file_range, SYS_copy_file_range, from, from_offset, to, to_offset, length, flags);
}

ALIAS(mmap64, mmap);
ALIAS(sendfile64, sendfile);
