//go:build cgo

#include "shim.h"

#if SHIM_BUILT

#include <arpa/inet.h>
#include <dlfcn.h>
#include <errno.h>
#include <stdio.h>
#include <string.h>

#include <infiniband/verbs.h>
#include <rdma/rdma_cma.h>

// The libraries are loaded on first use, so that a program starts without them.
// Their inline functions, which call through the device's context, need no entry.
#define VERBS_CALLS(X) \
	X(ibv_get_device_list) X(ibv_free_device_list) X(ibv_open_device) X(ibv_close_device) X(ibv_query_device) \
	X(ibv_get_async_event) X(ibv_ack_async_event) X(ibv_alloc_pd) X(ibv_dealloc_pd) X(ibv_reg_mr) X(ibv_dereg_mr) \
	X(ibv_create_comp_channel) X(ibv_destroy_comp_channel) X(ibv_create_cq) X(ibv_destroy_cq) X(ibv_get_cq_event) \
	X(ibv_ack_cq_events) X(ibv_create_srq) X(ibv_destroy_srq) X(ibv_modify_qp) X(ibv_qp_to_qp_ex) X(ibv_wc_status_str)
#define CM_CALLS(X) \
	X(rdma_create_event_channel) X(rdma_get_cm_event) X(rdma_ack_cm_event) X(rdma_create_id) X(rdma_destroy_id) \
	X(rdma_bind_addr) X(rdma_listen) X(rdma_resolve_addr) X(rdma_resolve_route) X(rdma_connect) X(rdma_accept) \
	X(rdma_reject) X(rdma_disconnect) X(rdma_create_qp_ex) X(rdma_destroy_qp) X(rdma_set_option) \
	X(rdma_get_devices) X(rdma_free_devices)

#define DECLARE(name) static __typeof__(name) *dl_##name;
VERBS_CALLS(DECLARE)
CM_CALLS(DECLARE)

// Only this call takes optional access flags. It is missing from old libraries.
static struct ibv_mr *(*dl_ibv_reg_mr_iova2)(struct ibv_pd *, void *, size_t, uint64_t iova, unsigned access);

// FLUSH is part of the stable ABI since rdma-core 45. It is spelled out here so
// that a program built with older headers uses it where the library has it.
enum { QP_WITH_FLUSH = 1 << 11, PLACE_GLOBAL = 1, PLACE_PERSISTENT = 2, SELECT_RANGE = 0 };
#define DEVICE_FLUSHES (3ULL << 38)
typedef void (*wr_flush)(struct ibv_qp_ex *, uint32_t rkey, uint64_t address, size_t length, uint8_t type, uint8_t level);

// The entry follows wr_abort and wr_atomic_write. It exists only in a queue
// pair that the provider agreed to create with QP_WITH_FLUSH.
static wr_flush flush_entry(struct ibv_qp_ex *qp) {
	wr_flush entry;
	memcpy(&entry, (char *)qp + offsetof(struct ibv_qp_ex, wr_abort) + 2 * sizeof entry, sizeof entry);
	return entry;
}

_Static_assert((int)SHIM_LOCAL_WRITE == IBV_ACCESS_LOCAL_WRITE && (int)SHIM_REMOTE_WRITE == IBV_ACCESS_REMOTE_WRITE &&
	(int)SHIM_REMOTE_READ == IBV_ACCESS_REMOTE_READ && (int)SHIM_BIND == IBV_ACCESS_MW_BIND, "access flags pass unchanged");

#define ID(id) ((struct rdma_cm_id *)(id))
#define PD(pd) ((struct ibv_pd *)(pd))

static struct rdma_event_channel *events;

static int failure(void) { return errno ? errno : EIO; }
static int outcome(int result) { return result ? failure() : 0; }

const char *shim_load(void) {
	void *library = dlopen("libibverbs.so.1", RTLD_NOW | RTLD_GLOBAL);
#define LOAD(name) if (!library || !(dl_##name = dlsym(library, #name))) return strdup(dlerror());
	VERBS_CALLS(LOAD)
	dl_ibv_reg_mr_iova2 = dlsym(library, "ibv_reg_mr_iova2");
	library = dlopen("librdmacm.so.1", RTLD_NOW);
	CM_CALLS(LOAD)
	return NULL;
}

// A driver may advertise windows that only the kernel can use, as bnxt_re does.
static bool makes_windows(struct ibv_context *context) {
	struct ibv_pd *pd = dl_ibv_alloc_pd(context);
	if (!pd) return false;
	struct ibv_mw *mw = ibv_alloc_mw(pd, IBV_MW_TYPE_2);
	bool made = mw && ibv_dealloc_mw(mw) == 0;
	dl_ibv_dealloc_pd(pd);
	return made;
}

int shim_query_device(shim_context handle, struct shim_device *device) {
	struct ibv_context *context = (struct ibv_context *)handle;
	struct ibv_device_attr_ex all = {0};
	struct verbs_context *extended = verbs_get_ctx_op(context, query_device_ex);
	if (!extended || extended->query_device_ex(context, NULL, &all, sizeof all)) {
		int error = dl_ibv_query_device(context, &all.orig_attr);
		if (error) return error;
	}
	struct ibv_device_attr *attr = &all.orig_attr;
	*device = (struct shim_device){
		.infiniband = context->device->transport_type == IBV_TRANSPORT_IB,
		.iwarp = context->device->transport_type == IBV_TRANSPORT_IWARP,
		.soft_roce = attr->vendor_id == 0xffffff || attr->vendor_id == 0,
		.windows = (attr->device_cap_flags & IBV_DEVICE_MEM_WINDOW_TYPE_2B) && makes_windows(context),
		.flush = (all.device_cap_flags_ex & DEVICE_FLUSHES) == DEVICE_FLUSHES,
		.max_srq_receives = attr->max_srq ? attr->max_srq_wr : 0,
		.max_qp_receives = attr->max_qp_wr,
		.max_initiator_depth = attr->max_qp_init_rd_atom,
		.max_responder_resources = attr->max_qp_rd_atom,
		.async_fd = context->async_fd,
	};
	snprintf(device->name, sizeof device->name, "%s", context->device->name);
	return 0;
}

int shim_list_devices(struct shim_device *devices, int capacity) {
	int count = 0;
	struct ibv_device **list = dl_ibv_get_device_list(NULL);
	if (!list) return 0;
	for (struct ibv_device **device = list; *device && count < capacity; device++) {
		struct ibv_context *context = dl_ibv_open_device(*device);
		if (!context) continue;
		count += shim_query_device((shim_context)context, &devices[count]) == 0;
		dl_ibv_close_device(context);
	}
	dl_ibv_free_device_list(list);
	return count;
}

static enum shim_event_kind device_event_kind(enum ibv_event_type type) {
	switch (type) {
	case IBV_EVENT_QP_ACCESS_ERR: return SHIM_ACCESS_ERROR;
	case IBV_EVENT_QP_FATAL: case IBV_EVENT_QP_REQ_ERR: return SHIM_QP_ERROR;
	case IBV_EVENT_QP_LAST_WQE_REACHED: return SHIM_LAST_RECEIVE;
	case IBV_EVENT_PORT_ERR: return SHIM_PORT_DOWN;
	case IBV_EVENT_DEVICE_FATAL: case IBV_EVENT_CQ_ERR: case IBV_EVENT_SRQ_ERR: return SHIM_DEVICE_GONE;
	default: return SHIM_IGNORED;
	}
}

int shim_next_device_event(shim_context context, struct shim_event *event) {
	struct ibv_async_event raw;
	if (dl_ibv_get_async_event((struct ibv_context *)context, &raw)) return failure();
	*event = (struct shim_event){.kind = device_event_kind(raw.event_type)};
	if (event->kind == SHIM_PORT_DOWN)
		event->port = raw.element.port_num;
	else if (event->kind != SHIM_IGNORED && event->kind != SHIM_DEVICE_GONE)
		event->handle = (uintptr_t)raw.element.qp->qp_context;
	dl_ibv_ack_async_event(&raw);
	return 0;
}

int shim_open_events(int *fd) {
	if (!events && !(events = dl_rdma_create_event_channel())) return failure();
	*fd = events->fd;
	return 0;
}

void shim_forget_lost_devices(void) {
	struct ibv_context **present = dl_rdma_get_devices(NULL);
	if (present) dl_rdma_free_devices(present);
}

static enum shim_event_kind event_kind(const struct rdma_cm_event *raw) {
	enum { REJECTED_BY_CONSUMER = 28 };
	switch (raw->event) {
	case RDMA_CM_EVENT_ADDR_RESOLVED: case RDMA_CM_EVENT_ROUTE_RESOLVED: case RDMA_CM_EVENT_ESTABLISHED: return SHIM_PROGRESS;
	case RDMA_CM_EVENT_CONNECT_REQUEST: return SHIM_REQUEST;
	case RDMA_CM_EVENT_REJECTED: return raw->status == REJECTED_BY_CONSUMER ? SHIM_REJECTED : SHIM_NO_LISTENER;
	case RDMA_CM_EVENT_ADDR_ERROR: case RDMA_CM_EVENT_ROUTE_ERROR: case RDMA_CM_EVENT_CONNECT_ERROR:
	case RDMA_CM_EVENT_UNREACHABLE: return SHIM_UNREACHABLE;
	case RDMA_CM_EVENT_DISCONNECTED: return SHIM_DISCONNECTED;
	case RDMA_CM_EVENT_DEVICE_REMOVAL: return SHIM_DEVICE_GONE;
	case RDMA_CM_EVENT_ADDR_CHANGE: return SHIM_ADDRESS_MOVED;
	default: return SHIM_IGNORED;
	}
}

int shim_next_event(struct shim_event *event) {
	struct rdma_cm_event *raw;
	if (dl_rdma_get_cm_event(events, &raw)) return failure();
	struct rdma_conn_param *param = &raw->param.conn;
	*event = (struct shim_event){
		.kind = event_kind(raw),
		.handle = (uintptr_t)raw->id->context,
		.id = (shim_id)raw->id,
		.initiator_depth = param->initiator_depth,
		.responder_resources = param->responder_resources,
		.private_bytes = param->private_data ? param->private_data_len : 0,
	};
	if (event->private_bytes) memcpy(event->private_data, param->private_data, event->private_bytes);
	return outcome(dl_rdma_ack_cm_event(raw));
}

int shim_create_id(uintptr_t handle, shim_id *id) {
	struct rdma_cm_id *created = NULL;
	int error = outcome(dl_rdma_create_id(events, &created, (void *)handle, RDMA_PS_TCP));
	*id = (shim_id)created;
	return error;
}

void shim_set_handle(shim_id id, uintptr_t handle) { ID(id)->context = (void *)handle; }

int shim_set_type_of_service(shim_id id, uint8_t type) {
	return outcome(dl_rdma_set_option(ID(id), RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &type, sizeof type));
}

shim_context shim_context_of(shim_id id, uint8_t *port) {
	*port = ID(id)->port_num;
	return (shim_context)ID(id)->verbs;
}

union any_address {
	struct sockaddr any;
	struct sockaddr_in v4;
	struct sockaddr_in6 v6;
};

static union any_address to_socket_address(const struct shim_address *from) {
	union any_address to;
	memset(&to, 0, sizeof to);
	if (from->v6) {
		to.v6 = (struct sockaddr_in6){.sin6_family = AF_INET6, .sin6_port = htons(from->port), .sin6_scope_id = from->scope};
		memcpy(&to.v6.sin6_addr, from->ip, 16);
	} else {
		to.v4 = (struct sockaddr_in){.sin_family = AF_INET, .sin_port = htons(from->port)};
		memcpy(&to.v4.sin_addr, from->ip, 4);
	}
	return to;
}

static struct shim_address from_socket_address(const struct sockaddr *any) {
	const union any_address *from = (const union any_address *)any;
	struct shim_address to = {.v6 = any->sa_family == AF_INET6};
	to.port = ntohs(to.v6 ? from->v6.sin6_port : from->v4.sin_port);
	memcpy(to.ip, to.v6 ? (const void *)&from->v6.sin6_addr : (const void *)&from->v4.sin_addr, to.v6 ? 16 : 4);
	return to;
}

void shim_addresses(shim_id id, struct shim_address *local, struct shim_address *peer) {
	*local = from_socket_address(rdma_get_local_addr(ID(id)));
	*peer = from_socket_address(rdma_get_peer_addr(ID(id)));
}

int shim_listen(shim_id id, const struct shim_address *address, int backlog) {
	union any_address local = to_socket_address(address);
	return outcome(dl_rdma_bind_addr(ID(id), &local.any) || dl_rdma_listen(ID(id), backlog));
}

int shim_resolve_address(shim_id id, const struct shim_address *address, int timeout_ms) {
	union any_address peer = to_socket_address(address);
	return outcome(dl_rdma_resolve_addr(ID(id), NULL, &peer.any, timeout_ms));
}

int shim_resolve_route(shim_id id, int timeout_ms) { return outcome(dl_rdma_resolve_route(ID(id), timeout_ms)); }

int shim_connect(shim_id id, bool accept, const void *data, uint8_t bytes, uint8_t initiator_depth, uint8_t responder_resources) {
	struct rdma_conn_param param = {
		.private_data = data,
		.private_data_len = bytes,
		.initiator_depth = initiator_depth,
		.responder_resources = responder_resources,
		.retry_count = 6,
		.rnr_retry_count = 0,
	};
	return outcome((accept ? dl_rdma_accept : dl_rdma_connect)(ID(id), &param));
}

int shim_reject(shim_id id, const void *data, uint8_t bytes) { return outcome(dl_rdma_reject(ID(id), data, bytes)); }
int shim_destroy_id(shim_id id) { return outcome(dl_rdma_destroy_id(ID(id))); }

int shim_create_pd(shim_context context, shim_pd *pd) {
	return outcome(!(*pd = (shim_pd)dl_ibv_alloc_pd((struct ibv_context *)context)));
}

int shim_destroy_pd(shim_pd pd) { return dl_ibv_dealloc_pd(PD(pd)); }

int shim_register(shim_pd pd, uintptr_t address, size_t bytes, unsigned access, shim_mr *handle, uint32_t *lkey, uint32_t *rkey) {
	struct ibv_mr *mr = NULL;
	bool relaxed = (access & SHIM_RELAXED_ORDERING) && dl_ibv_reg_mr_iova2;
	if (relaxed) mr = dl_ibv_reg_mr_iova2(PD(pd), (void *)address, bytes, address, access);
	// The flag is meant to be optional, but a driver may refuse it.
	if (!relaxed || (!mr && (errno == EINVAL || errno == EOPNOTSUPP)))
		mr = dl_ibv_reg_mr(PD(pd), (void *)address, bytes, access & ~SHIM_RELAXED_ORDERING);
	if (!mr) return failure();
	*handle = (shim_mr)mr, *lkey = mr->lkey, *rkey = mr->rkey;
	return 0;
}

int shim_deregister(shim_mr mr) { return dl_ibv_dereg_mr((struct ibv_mr *)mr); }

int shim_create_window(shim_pd pd, shim_mw *handle, uint32_t *key) {
	struct ibv_mw *mw = ibv_alloc_mw(PD(pd), IBV_MW_TYPE_2);
	if (!mw) return failure();
	*handle = (shim_mw)mw, *key = mw->rkey;
	return 0;
}

int shim_destroy_window(shim_mw mw) { return ibv_dealloc_mw((struct ibv_mw *)mw); }

int shim_create_queues(shim_pd pd, int completions, int shared_receives, struct shim_queues *queues) {
	struct ibv_comp_channel *channel = dl_ibv_create_comp_channel(PD(pd)->context);
	if (!channel) return failure();
	queues->channel = (uintptr_t)channel, queues->fd = channel->fd;
	if (!(queues->cq = (uintptr_t)dl_ibv_create_cq(PD(pd)->context, completions, NULL, channel, 0))) return failure();
	struct ibv_srq_init_attr attr = {.attr = {.max_wr = shared_receives, .max_sge = 1}};
	return outcome(shared_receives && !(queues->srq = (uintptr_t)dl_ibv_create_srq(PD(pd), &attr)));
}

int shim_destroy_queues(struct shim_queues *queues) {
	int error = 0;
	if (queues->srq) error = dl_ibv_destroy_srq((struct ibv_srq *)queues->srq);
	if (queues->cq && !error) error = dl_ibv_destroy_cq((struct ibv_cq *)queues->cq);
	if (queues->channel && !error) error = dl_ibv_destroy_comp_channel((struct ibv_comp_channel *)queues->channel);
	return error;
}

int shim_create_qp(shim_id id, shim_pd pd, const struct shim_queues *queues, int sends, int receives, bool flush, uint32_t *number) {
	struct ibv_qp_init_attr_ex attr = {
		.qp_context = ID(id)->context,
		.send_cq = (struct ibv_cq *)queues->cq,
		.recv_cq = (struct ibv_cq *)queues->cq,
		.srq = (struct ibv_srq *)queues->srq,
		.cap = {.max_send_wr = sends, .max_send_sge = 2, .max_recv_wr = receives, .max_recv_sge = receives > 0},
		.qp_type = IBV_QPT_RC,
		.comp_mask = IBV_QP_INIT_ATTR_PD | (flush ? IBV_QP_INIT_ATTR_SEND_OPS_FLAGS : 0),
		.pd = PD(pd),
		.send_ops_flags = flush ? QP_WITH_FLUSH : 0,
	};
	if (dl_rdma_create_qp_ex(ID(id), &attr)) return failure();
	*number = ID(id)->qp->qp_num;
	return 0;
}

void shim_halt_qp(shim_id id) {
	struct ibv_qp_attr attr = {.qp_state = IBV_QPS_ERR};
	dl_ibv_modify_qp(ID(id)->qp, &attr, IBV_QP_STATE);
}

void shim_disconnect(shim_id id) { dl_rdma_disconnect(ID(id)); }
void shim_destroy_qp(shim_id id) { dl_rdma_destroy_qp(ID(id)); }

static int post_flush(struct ibv_qp *plain, const struct shim_work *work) {
	struct ibv_qp_ex *qp = dl_ibv_qp_to_qp_ex(plain);
	if (!qp || !flush_entry(qp)) return EOPNOTSUPP;
	ibv_wr_start(qp);
	qp->wr_id = work->id;
	qp->wr_flags = IBV_SEND_SIGNALED;
	flush_entry(qp)(qp, work->remote.key, work->remote.address, work->remote.length,
		work->access == SHIM_FLUSH_PERSISTENT ? PLACE_PERSISTENT : PLACE_GLOBAL, SELECT_RANGE);
	return ibv_wr_complete(qp);
}

int shim_post(shim_id id, struct shim_work work) {
	struct ibv_sge spans[2];
	struct ibv_send_wr *bad, wr = {.wr_id = work.id, .sg_list = spans, .send_flags = IBV_SEND_SIGNALED};
	for (struct shim_span *span = work.local; span < work.local + 2; span++)
		if (span->length) spans[wr.num_sge++] = (struct ibv_sge){span->address, span->length, span->key};
	wr.wr.rdma.remote_addr = work.remote.address;
	wr.wr.rdma.rkey = work.remote.key;

	switch (work.opcode) {
	case SHIM_SEND: wr.opcode = IBV_WR_SEND; break;
	case SHIM_READ: wr.opcode = IBV_WR_RDMA_READ; break;
	case SHIM_WRITE: wr.opcode = IBV_WR_RDMA_WRITE; break;
	case SHIM_WRITE_IMMEDIATE:
		wr.opcode = IBV_WR_RDMA_WRITE_WITH_IMM;
		wr.imm_data = htonl(work.immediate);
		break;
	case SHIM_BIND_WINDOW:
		wr.opcode = IBV_WR_BIND_MW;
		wr.bind_mw.mw = (struct ibv_mw *)work.window;
		wr.bind_mw.rkey = work.remote.key;
		wr.bind_mw.bind_info = (struct ibv_mw_bind_info){(struct ibv_mr *)work.region, work.remote.address, work.remote.length, work.access};
		break;
	case SHIM_INVALIDATE:
		wr.opcode = IBV_WR_LOCAL_INV;
		wr.invalidate_rkey = work.remote.key;
		break;
	case SHIM_FLUSH: return post_flush(ID(id)->qp, &work);
	}
	int error = ibv_post_send(ID(id)->qp, &wr, &bad);
	// The next bind of a window is checked against the key that it has now.
	if (!error && work.opcode == SHIM_BIND_WINDOW) wr.bind_mw.mw->rkey = work.remote.key;
	return error;
}

int shim_post_receive(uintptr_t srq, shim_id id, uint64_t work_id, struct shim_span buffer) {
	struct ibv_sge span = {buffer.address, buffer.length, buffer.key};
	struct ibv_recv_wr *bad, wr = {.wr_id = work_id, .sg_list = &span, .num_sge = 1};
	return srq ? ibv_post_srq_recv((struct ibv_srq *)srq, &wr, &bad) : ibv_post_recv(ID(id)->qp, &wr, &bad);
}

static enum shim_status status_of(enum ibv_wc_status status) {
	switch (status) {
	case IBV_WC_SUCCESS: return SHIM_OK;
	case IBV_WC_WR_FLUSH_ERR: return SHIM_FLUSHED;
	case IBV_WC_REM_ACCESS_ERR: return SHIM_DENIED;
	case IBV_WC_RNR_RETRY_EXC_ERR: return SHIM_NOT_READY;
	case IBV_WC_RETRY_EXC_ERR: return SHIM_NO_ANSWER;
	default: return SHIM_FAILED;
	}
}

int shim_poll(uintptr_t cq, struct shim_completion *batch) {
	struct ibv_wc raw[SHIM_POLL_BATCH];
	int count = ibv_poll_cq((struct ibv_cq *)cq, SHIM_POLL_BATCH, raw);
	for (int i = 0; i < count; i++)
		batch[i] = (struct shim_completion){
			.id = raw[i].wr_id,
			.qp_number = raw[i].qp_num,
			.length = raw[i].byte_len,
			.immediate = ntohl(raw[i].imm_data),
			.status = status_of(raw[i].status),
			.raw_status = raw[i].status,
			.was_write = raw[i].opcode == IBV_WC_RECV_RDMA_WITH_IMM,
		};
	return count;
}

int shim_arm(const struct shim_queues *queues) {
	struct ibv_cq *cq;
	void *unused;
	while (!dl_ibv_get_cq_event((struct ibv_comp_channel *)queues->channel, &cq, &unused)) dl_ibv_ack_cq_events(cq, 1);
	return ibv_req_notify_cq((struct ibv_cq *)queues->cq, 0);
}

const char *shim_status_text(int raw_status) { return dl_ibv_wc_status_str(raw_status); }

#endif
