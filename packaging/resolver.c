// Go's resolver is compiled with this host's headers. Before glibc 2.34, the
// function that it calls had only another name.
int __res_search(const char *name, int class, int type, unsigned char *answer, int bytes);

__attribute__((visibility("hidden"))) int res_search(const char *name, int class, int type, unsigned char *answer, int bytes) {
	return __res_search(name, class, type, answer, bytes);
}
