// Preloaded beneath Soft-RoCE, this reports what crfs asks of a device. With
// $NO_WINDOWS it also fails to make the windows that the device advertises, as
// bnxt_re does.
#include <dlfcn.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

#include <infiniband/verbs.h>

static void *real(const char *name) { return dlsym(dlopen("libibverbs.so.1", RTLD_NOW), name); }

static struct ibv_mw *refuse_window(__attribute__((unused)) struct ibv_pd *pd, __attribute__((unused)) enum ibv_mw_type type) {
	errno = EOPNOTSUPP;
	return NULL;
}

struct ibv_context *ibv_open_device(struct ibv_device *device) {
	struct ibv_context *context = ((__typeof__(&ibv_open_device))real("ibv_open_device"))(device);
	if (context && getenv("NO_WINDOWS")) {
		context->ops.alloc_mw = refuse_window;
	}
	return context;
}

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int attr_mask) {
	if (attr_mask & IBV_QP_AV) {
		(void)fprintf(stderr, "traffic class %d\n", attr->ah_attr.grh.traffic_class);
	}
	return ((__typeof__(&ibv_modify_qp))real("ibv_modify_qp"))(qp, attr, attr_mask);
}

// Providers register memory through this call, which has no public header.
int ibv_cmd_reg_mr(struct ibv_pd *pd, void *address, size_t bytes, uint64_t iova, int access, void *region, void *command,
	size_t command_bytes, void *reply, size_t reply_bytes) {
	(void)fprintf(stderr, "%s ordering\n", access & IBV_ACCESS_RELAXED_ORDERING ? "relaxed" : "strict");
	return ((__typeof__(&ibv_cmd_reg_mr))real("ibv_cmd_reg_mr"))(pd, address, bytes, iova, access, region, command, command_bytes, reply, reply_bytes);
}
