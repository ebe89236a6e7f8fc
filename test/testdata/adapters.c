// A stand-in for libibverbs and librdmacm that has one device, named by $ADAPTER.
// It describes itself as that driver does, and carries no traffic.
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include <infiniband/verbs.h>

static struct ibv_device adapter, *devices[] = {&adapter, NULL};
static struct ibv_context opened = {.device = &adapter};
static struct ibv_pd domain = {.context = &opened};
static struct ibv_mw window = {.context = &opened};

static int driver_is(const char *name) { return strncmp(adapter.name, name, strlen(name)) == 0; }

// bnxt_re's kernel driver advertises windows, and its provider has no call for them.
static struct ibv_mw *alloc_mw(struct ibv_pd *in, enum ibv_mw_type type) {
	errno = EOPNOTSUPP;
	return in == &domain && type == IBV_MW_TYPE_2 && !driver_is("bnxt_re") ? &window : NULL;
}

static int dealloc_mw(struct ibv_mw *mw) { return mw == &window ? 0 : EINVAL; }

struct ibv_device **ibv_get_device_list(int *num_devices) {
	const char *name = getenv("ADAPTER");
	memccpy(adapter.name, name ? name : "", 0, sizeof adapter.name - 1);
	adapter.transport_type = driver_is("cxgb4") ? IBV_TRANSPORT_IWARP : driver_is("efa") ? IBV_TRANSPORT_UNSPECIFIED : IBV_TRANSPORT_IB;
	opened.ops.alloc_mw = alloc_mw;
	opened.ops.dealloc_mw = dealloc_mw;
	if (num_devices) {
		*num_devices = 1;
	}
	return devices;
}

#define UNUSED __attribute__((unused))

void ibv_free_device_list(UNUSED struct ibv_device **list) {}
struct ibv_context *ibv_open_device(UNUSED struct ibv_device *device) { return &opened; }
int ibv_close_device(UNUSED struct ibv_context *context) { return 0; }
struct ibv_pd *ibv_alloc_pd(UNUSED struct ibv_context *context) { return &domain; }
int ibv_dealloc_pd(UNUSED struct ibv_pd *pd) { return 0; }

int ibv_query_device(UNUSED struct ibv_context *context, struct ibv_device_attr *device_attr) {
	*device_attr = (struct ibv_device_attr){.vendor_id = 1, .device_cap_flags = IBV_DEVICE_MEM_WINDOW_TYPE_2B};
	return 0;
}

// crfs looks these up, and has no cause to call them.
#define NEVER(name) \
	void never_##name(void) __asm__(#name); \
	void never_##name(void) { abort(); }
NEVER(ibv_get_async_event) NEVER(ibv_ack_async_event) NEVER(ibv_reg_mr) NEVER(ibv_dereg_mr)
NEVER(ibv_create_comp_channel) NEVER(ibv_destroy_comp_channel) NEVER(ibv_create_cq) NEVER(ibv_destroy_cq)
NEVER(ibv_get_cq_event) NEVER(ibv_ack_cq_events) NEVER(ibv_create_srq) NEVER(ibv_destroy_srq)
NEVER(ibv_modify_qp) NEVER(ibv_qp_to_qp_ex) NEVER(ibv_wc_status_str) NEVER(rdma_create_event_channel)
NEVER(rdma_get_cm_event) NEVER(rdma_ack_cm_event) NEVER(rdma_create_id) NEVER(rdma_destroy_id)
NEVER(rdma_bind_addr) NEVER(rdma_listen) NEVER(rdma_resolve_addr) NEVER(rdma_resolve_route)
NEVER(rdma_connect) NEVER(rdma_accept) NEVER(rdma_reject) NEVER(rdma_disconnect)
NEVER(rdma_create_qp_ex) NEVER(rdma_destroy_qp) NEVER(rdma_set_option) NEVER(rdma_get_devices)
NEVER(rdma_free_devices)
