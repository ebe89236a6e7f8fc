// The calls that Go makes into libibverbs and librdmacm. No type of theirs
// appears here, so the package builds where their headers are missing.
//
// A function that returns int gives 0 or an errno, unless it says otherwise.
#ifndef CRFS_SHIM_H
#define CRFS_SHIM_H

#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>

#if __has_include(<infiniband/verbs.h>) && __has_include(<rdma/rdma_cma.h>) && !defined(CRFS_NO_VERBS)
#define SHIM_BUILT 1
#define SHIM(signature) signature;
#else
#define SHIM_BUILT 0
#define SHIM(signature) static inline signature { abort(); }
#endif

// Objects of the libraries. Go holds them, and never looks inside.
typedef uintptr_t shim_id, shim_context, shim_pd, shim_mr, shim_mw;

struct shim_address {
	uint8_t ip[16]; // IPv4 in the first four bytes
	bool v6;
	uint16_t port;
	uint32_t scope;
};

enum shim_event_kind {
	SHIM_IGNORED,
	SHIM_PROGRESS, // the address or route is resolved, or the connection established
	SHIM_REQUEST,
	SHIM_REJECTED,
	SHIM_NO_LISTENER,
	SHIM_UNREACHABLE,
	SHIM_DISCONNECTED,
	SHIM_DEVICE_GONE,
	SHIM_ADDRESS_MOVED,
	SHIM_PORT_DOWN,
	SHIM_ACCESS_ERROR,
	SHIM_QP_ERROR,
	SHIM_LAST_RECEIVE,
};

struct shim_event {
	enum shim_event_kind kind;
	uintptr_t handle; // of the id; in a request, of its listener
	shim_id id;       // the new id of a request
	uint8_t port, initiator_depth, responder_resources, private_bytes;
	uint8_t private_data[255];
};

struct shim_device {
	char name[64];
	bool infiniband; // its transport, which RoCE has too
	bool iwarp, soft_roce, windows, flush;
	int max_srq_receives, max_qp_receives, max_initiator_depth, max_responder_resources;
	int async_fd;
};

// A completion queue, with its channel and perhaps a shared receive queue.
struct shim_queues {
	uintptr_t channel, cq, srq;
	int fd;
};

struct shim_span {
	uint64_t address;
	uint32_t length, key;
};

enum shim_access {
	SHIM_LOCAL_WRITE = 1 << 0,
	SHIM_REMOTE_WRITE = 1 << 1,
	SHIM_REMOTE_READ = 1 << 2,
	SHIM_BIND = 1 << 4,
	SHIM_FLUSH_VISIBLE = 1 << 8,
	SHIM_FLUSH_PERSISTENT = 1 << 9,
	SHIM_RELAXED_ORDERING = 1 << 20, // dropped where it is unknown
};

enum shim_opcode { SHIM_SEND, SHIM_READ, SHIM_WRITE, SHIM_WRITE_IMMEDIATE, SHIM_FLUSH, SHIM_BIND_WINDOW, SHIM_INVALIDATE };

struct shim_work {
	uint64_t id;
	enum shim_opcode opcode;
	struct shim_span local[2]; // empty ones are left out
	struct shim_span remote;   // also what a window opens, and its new key
	uint32_t immediate;
	unsigned access; // of a window, or the level of a FLUSH
	shim_mw window;
	shim_mr region;
};

enum shim_status { SHIM_OK, SHIM_FLUSHED, SHIM_DENIED, SHIM_NOT_READY, SHIM_NO_ANSWER, SHIM_FAILED };

struct shim_completion {
	uint64_t id;
	uint32_t qp_number, length, immediate;
	enum shim_status status;
	int raw_status;
	bool was_write;
};

enum { SHIM_POLL_BATCH = 32 };

// Returns NULL, or why the libraries could not be loaded.
SHIM(const char *shim_load(void))
// Returns how many of the devices it described.
SHIM(int shim_list_devices(struct shim_device *devices, int capacity))
SHIM(int shim_query_device(shim_context context, struct shim_device *device))
SHIM(int shim_next_device_event(shim_context context, struct shim_event *event))

SHIM(int shim_open_events(int *fd))
// Has librdmacm close the devices that have gone, and that no id uses.
SHIM(void shim_forget_lost_devices(void))
SHIM(int shim_next_event(struct shim_event *event))
SHIM(int shim_create_id(uintptr_t handle, shim_id *id))
SHIM(void shim_set_handle(shim_id id, uintptr_t handle))
SHIM(int shim_set_type_of_service(shim_id id, uint8_t type))
SHIM(shim_context shim_context_of(shim_id id, uint8_t *port))
SHIM(void shim_addresses(shim_id id, struct shim_address *local, struct shim_address *peer))
SHIM(int shim_listen(shim_id id, const struct shim_address *address, int backlog))
SHIM(int shim_resolve_address(shim_id id, const struct shim_address *address, int timeout_ms))
SHIM(int shim_resolve_route(shim_id id, int timeout_ms))
SHIM(int shim_connect(shim_id id, bool accept, const void *data, uint8_t bytes, uint8_t initiator_depth, uint8_t responder_resources))
SHIM(int shim_reject(shim_id id, const void *data, uint8_t bytes))
SHIM(int shim_destroy_id(shim_id id))

SHIM(int shim_create_pd(shim_context context, shim_pd *pd))
SHIM(int shim_destroy_pd(shim_pd pd))
SHIM(int shim_register(shim_pd pd, uintptr_t address, size_t bytes, unsigned access, shim_mr *mr, uint32_t *lkey, uint32_t *rkey))
SHIM(int shim_deregister(shim_mr mr))
SHIM(int shim_create_window(shim_pd pd, shim_mw *mw, uint32_t *key))
SHIM(int shim_destroy_window(shim_mw mw))

// After a failure, the caller still destroys the queues.
SHIM(int shim_create_queues(shim_pd pd, int completions, int shared_receives, struct shim_queues *queues))
SHIM(int shim_destroy_queues(struct shim_queues *queues))
SHIM(int shim_create_qp(shim_id id, shim_pd pd, const struct shim_queues *queues, int sends, int receives, bool flush, uint32_t *number))
// These two fail only where there is no device or no connection, which is as good.
SHIM(void shim_halt_qp(shim_id id))
SHIM(void shim_disconnect(shim_id id))
SHIM(void shim_destroy_qp(shim_id id))

SHIM(int shim_post(shim_id id, struct shim_work work))
// Posts to srq, or if that is 0 to the queue pair of id.
SHIM(int shim_post_receive(uintptr_t srq, shim_id id, uint64_t work_id, struct shim_span buffer))
// Returns how many completions it stored, or a negative number.
SHIM(int shim_poll(uintptr_t cq, struct shim_completion *batch))
// Takes the channel's notifications, and asks for one more.
SHIM(int shim_arm(const struct shim_queues *queues))
SHIM(const char *shim_status_text(int raw_status))

#endif
