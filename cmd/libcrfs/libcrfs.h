// libcrfs.so is a shortcut for written data: it copies a program's writes to a
// crfs mount into a ring of shared memory, which the mount's process empties.
//
// Every descriptor is the kernel's own, so whatever the library declines or
// misses still works through FUSE. It starts no thread, calls no allocator and
// keeps no descriptor open. internal/mount/ring describes the ring.
#ifndef LIBCRFS_H
#define LIBCRFS_H

#include <stdbool.h>
#include <stddef.h>
#include <sys/types.h>
#include <sys/uio.h>

#define EXPORT __attribute__((visibility("default")))

// AT_FILE_OFFSET has a write go where the descriptor's own offset says.
#define AT_FILE_OFFSET ((off_t)-1)

// ring_start prepares a process. Until then every call is declined.
void ring_start(void);

// ring_wants counts a write of so many bytes, and says whether to offer it to
// ring_write. It is all that a file on another filesystem usually costs.
bool ring_wants(int fd, size_t bytes);

// ring_write returns false if it did nothing, and the caller must make the
// system call. Otherwise *result and errno are those of the write.
bool ring_write(int fd, const struct iovec *parts, int count, off_t offset, ssize_t *result);

// ring_forget comes before a close, so that the next file starts afresh.
void ring_forget(int fd);

// ring_hold detaches a descriptor that is about to become another file, and
// keeps it so until ring_release.
bool ring_hold(int fd);
void ring_release(int fd, bool held);

// ring_forbid has the mount empty the rings of a file, and give it no more while
// this open of it lasts.
void ring_forbid(int fd);

// may_be_crfs makes no request of any filesystem.
bool may_be_crfs(int fd);

// next_function finds the function that the library stands in front of.
void (*next_function(const char *name))(void);

#endif
