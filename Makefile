VERSION ?= $(shell git describe --tags --match 'v*' --dirty 2>/dev/null || echo v0.1.0+$$(git rev-parse --short HEAD 2>/dev/null || echo source))
MOUNTPOINT ?= $(HOME)/crfs
LDFLAGS = -X github.com/crfs/crfs/internal/sys/release.name=$(VERSION)
# The race detector needs a C compiler.
RACE = $(if $(filter 1,$(shell go env CGO_ENABLED)),-race)
# Go's build cache would not notice RDMA headers that are installed later.
ifeq ($(shell $(CC) -E -include rdma/rdma_cma.h - </dev/null >/dev/null 2>&1 && echo found),)
export CGO_CFLAGS += -O2 -g -DCRFS_NO_VERBS
endif

BIN ?= bin
CFLAGS ?= -O2 -g
C_RULES = -std=gnu11 -D_GNU_SOURCE -Wall -Wextra -Wconversion -Wshadow -Werror

.PHONY: build library mount test test-cluster test-compat test-locks test-race test-soaks test-jobs test-vm test-old-kernel fuzz lint bench bench-store dist clean

# Without a C compiler there is no library, and "crfs run" says so.
build: $(if $(shell command -v $(CC)),library)
	go build -trimpath -ldflags '$(LDFLAGS)' -o '$(BIN)/' ./cmd/...

# It is renamed into place, since running programs may have the old one mapped.
library:
	@mkdir -p '$(BIN)'
	$(CC) $(C_RULES) $(CFLAGS) -shared -fPIC -fvisibility=hidden -fexceptions -Wl,-z,now,-z,nodelete -o '$(BIN)/libcrfs.so.new' cmd/libcrfs/*.c -pthread -ldl
	@mv '$(BIN)/libcrfs.so.new' '$(BIN)/libcrfs.so'

mount: build
	mkdir -p '$(MOUNTPOINT)'
	bin/crfs mount '$(MOUNTPOINT)'

# The race detector cannot see into the programs that ./test runs, and would
# make the store's full crash test take minutes. Nor can the test cache, which
# would repeat an old pass after they have changed.
test:
	go test -count=1 -vet=off -timeout 30m ./test ./persist
	CRFS_CRASH_STATES=500 go test -count=1 -vet=off -timeout 30m $(RACE) $$(go list ./... | grep -v '/test$$')

# The same end-to-end tests, with a name server and two data servers for each server.
test-cluster:
	CRFS_CLUSTER=1 go test -count=1 -vet=off -timeout 30m ./test $(TESTFLAGS)

test-compat: build
	CRFS_BIN="$$PWD/bin" go test -count=1 -vet=off -timeout 30m -tags compat ./test/compat $(TESTFLAGS)

# Reports go to files, because a program that is killed or runs in the background
# shows neither its exit code nor its output. Some run as other users.
test-race:
	@set -e; dir=$$(mktemp -d); trap 'rm -rf "$$dir"' EXIT; trap 'exit 1' INT TERM; \
	chmod 755 "$$dir"; mkdir -m 1777 "$$dir/reports"; \
	go build -race -trimpath -ldflags '$(LDFLAGS)' -o "$$dir/" ./cmd/...; \
	$(MAKE) library BIN="$$dir"; \
	status=0; \
	CRFS_BIN="$$dir" GORACE="log_path=$$dir/reports/race atexit_sleep_ms=0" \
		go test -count=1 -vet=off -timeout 90m ./test $(TESTFLAGS) || status=$$?; \
	[ -z "$$(ls "$$dir/reports")" ] || { tail -v -n +1 "$$dir"/reports/*; echo "the race detector reported the above"; exit 1; }; \
	exit $$status

# A million updates under locks, where CI makes 20,000.
test-locks:
	CRFS_LOCKED_UPDATES=1000000 go test -count=1 -vet=off -timeout 4h -v -run TestNoUpdateUnderALockIsLost ./test

# The long runs of the cluster's crash simulation and soaks.
test-soaks:
	CRFS_CLUSTER_STATES=100000 go test -count=1 -vet=off -timeout 1h -v -run TestPowerCutsToAnySubset ./internal/store/cluster
	CRFS_CLUSTER_KILLS=200 CRFS_NODE_LOSSES=100 go test -count=1 -vet=off -timeout 1h -v -run 'TestSoakOfACluster|TestSoakOfLazy' ./test

# The recipes of docs/jobs.md with the real frameworks and Slurm, which are too large for CI.
test-jobs: JOBS = $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/crfs-ci/jobs
test-jobs:
	[ -e '$(JOBS)/.complete' ] || { micromamba create -q -y -p '$(JOBS)' -c conda-forge \
		pytorch-cpu transformers accelerate lightning orbax-checkpoint 'jaxlib=*=cpu*' && touch '$(JOBS)/.complete'; }
	CRFS_JOBS_BIN='$(JOBS)/bin' CRFS_JOB_KILLS=$${CRFS_JOB_KILLS:-20} \
		go test -count=1 -vet=off -timeout 3h -tags jobs -run 'TestTheRecipe|Torch' ./test $(TESTFLAGS)

test-vm:
	scripts/test-vm

# The tests of a mount, in a guest with the oldest kernel that the distribution has.
# Those that are skipped need Linux 6.6: for a writable mapping, or for attributes on tmpfs.
OLD_KERNEL_TESTS ?= KernelRefuses|PosixCalls|OneRequest|OpenSeesWhatAnother|LockSees|LockWait|WhenWrites|Writeback|TakeTurns|TellsADeath
test-old-kernel: SKIPPED = PosixCalls/dir|PosixCalls/^shm$$/mappings|TellsADeath/mapping|WhenWrites/^dir$$
test-old-kernel: export KERNEL = oldest
test-old-kernel: build
	scripts/vm --check || scripts/vm --setup
	go test -c -vet=off -o '$(BIN)/e2e.test' ./test
	LIMIT=1800 scripts/vm 'uname -r; cp -r $(BIN) /dev/shm/bin; cd test; CRFS_BIN=/dev/shm/bin /dev/shm/bin/e2e.test -test.v -test.run "$(OLD_KERNEL_TESTS)" -test.skip "$(SKIPPED)"'

fuzz:
	scripts/fuzz

# The linter's cache, and under -trimpath Go's cache of cgo output, hold absolute
# paths but are keyed by content, so another checkout's entries name files that
# may be gone. The compiler ignores -D in a module, but it enters the key.
lint: C_FILES = $(wildcard cmd/libcrfs/*.c test/testdata/*.c bench/libc/*.c)
lint: CHECKOUT = $(firstword $(shell pwd -P | cksum))
lint:
	@unformatted=$$(gofmt -l .); [ -z "$$unformatted" ] || { echo "run gofmt on: $$unformatted"; exit 1; }
	ruff check --quiet --no-cache --select E,F,B,ANN --line-length 140
	go vet -tags guest,compat,jobs ./...
	$(if $(C_FILES),clang-tidy --quiet $(C_FILES) -- $(C_RULES))
	GOLANGCI_LINT_CACHE="$$PWD/bin/lint-$(CHECKOUT)" GOFLAGS="$$(go env GOFLAGS) -gcflags=./...=-D=$(CHECKOUT)" \
		golangci-lint run ./...

bench: build
	go build -trimpath -o bin/bench-suite ./bench/suite
	$(CC) $(C_RULES) $(CFLAGS) -o bin/bench-libc bench/libc/*.c
	scripts/bench $(BENCHFLAGS)

bench-store:
	go test ./persist ./server -run '^$$' -bench Many -benchtime 1x
	go test ./internal/store/checkpoint -run '^$$' -bench Many -benchtime 300x

dist:
	VERSION='$(VERSION)' LDFLAGS='$(LDFLAGS)' scripts/dist

clean:
	rm -rf bin dist
