// The C library writes a stream's buffer by a call of its own, which cannot be
// intercepted. So streams that write to crfs get a buffer large enough for FUSE.
#include "libcrfs.h"

#include <errno.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

enum { BUFFER_BYTES = 512 << 10, MAX_BUFFERS = 64 };

// A buffer is mapped when it is first needed, and kept for the next stream.
static struct buffer {
	FILE *_Atomic stream;
	char *bytes;
} buffers[MAX_BUFFERS];

// A stream that is also read would fetch a whole buffer after every seek.
static bool only_writes(const char *mode) { return mode[0] != 'r' && !strchr(mode, '+'); }

static struct buffer *take_buffer(FILE *stream) {
	for (struct buffer *b = buffers; b < buffers + MAX_BUFFERS; b++) {
		FILE *user = NULL;
		// One that is still this stream's was closed behind the library's back.
		if (atomic_compare_exchange_strong(&b->stream, &user, stream) || user == stream) {
			return b;
		}
	}
	return NULL;
}

static FILE *enlarge(FILE *stream, const char *mode) {
	int saved = errno;
	struct buffer *b = stream && only_writes(mode) && may_be_crfs(fileno(stream)) ? take_buffer(stream) : NULL;
	if (b && !b->bytes) {
		void *memory = mmap(NULL, BUFFER_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
		b->bytes = memory == MAP_FAILED ? NULL : memory;
	}
	if (b && b->bytes) {
		(void)setvbuf(stream, b->bytes, _IOFBF, BUFFER_BYTES); // else it keeps its own
	}
	errno = saved;
	return stream;
}

// Streams are opened only where the allocator works, so dlsym is safe here.
#define NEXT(name)                                                    \
	static __typeof__(name) *_Atomic next;                        \
	if (!next) {                                                  \
		next = (__typeof__(name) *)next_function(#name);      \
	}

EXPORT FILE *fopen(const char *path, const char *mode) {
	NEXT(fopen)
	return enlarge(next(path, mode), mode);
}

EXPORT __typeof__(fopen) fopen64 __attribute__((alias("fopen")));

EXPORT FILE *fdopen(int fd, const char *mode) {
	NEXT(fdopen)
	return enlarge(next(fd, mode), mode);
}

EXPORT int fclose(FILE *stream) {
	NEXT(fclose)
	int saved = errno;
	ring_forget(fileno(stream)); // C++ streams call write and fclose
	errno = saved;
	// Once the stream is freed its address may be another's, so it gives way to a mark.
	static FILE *const closing = (FILE *)buffers;
	struct buffer *b = buffers;
	for (FILE *user = stream; b < buffers + MAX_BUFFERS; b++, user = stream) {
		if (atomic_load(&b->stream) == stream && atomic_compare_exchange_strong(&b->stream, &user, closing)) {
			break;
		}
	}
	int result = next(stream);
	if (b < buffers + MAX_BUFFERS) {
		atomic_store(&b->stream, NULL);
	}
	return result;
}
