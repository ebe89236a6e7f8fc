version: "2"
run:
  build-tags: [guest, compat, jobs]
linters:
  default: standard
  enable: [depguard, errorlint, misspell, nolintlint, revive, unconvert]
  disable: [govet] # make lint runs go vet itself
  settings:
    # The import rule of docs/architecture.md. Tests and their helpers are exempt.
    depguard:
      rules:
        base:
          list-mode: lax
          files:
            - "${base-path}/internal/sys/**"
            - "${base-path}/internal/vfs/**"
            - "${base-path}/bufpool/**"
            - "!$test"
            - "!**/vfstest/**"
          allow:
            - github.com/crfs/crfs/internal/sys
            - github.com/crfs/crfs/internal/vfs
            - github.com/crfs/crfs/bufpool
          deny: [{pkg: github.com/crfs/crfs, desc: "the base imports nothing above it"}]
        rpc:
          list-mode: lax
          files:
            - "${base-path}/internal/rpc/**"
            - "${base-path}/rpcrdma/**"
            - "${base-path}/pincache/**"
            - "!$test"
            - "!**/fabrictest/**"
          allow:
            - github.com/crfs/crfs/internal/sys
            - github.com/crfs/crfs/internal/vfs
            - github.com/crfs/crfs/bufpool
            - github.com/crfs/crfs/internal/rpc
            - github.com/crfs/crfs/rpcrdma
            - github.com/crfs/crfs/pincache
          deny: [{pkg: github.com/crfs/crfs, desc: "the RPC layer imports only the base"}]
        mount-side:
          list-mode: lax
          files:
            - "${base-path}/internal/mount/**"
            - "${base-path}/client/**"
            - "${base-path}/fusefs/**"
            - "!$test"
          allow:
            - github.com/crfs/crfs/internal/sys
            - github.com/crfs/crfs/internal/vfs
            - github.com/crfs/crfs/bufpool
            - github.com/crfs/crfs/internal/rpc
            - github.com/crfs/crfs/rpcrdma
            - github.com/crfs/crfs/pincache
            - github.com/crfs/crfs/internal/mount
            - github.com/crfs/crfs/client
            - github.com/crfs/crfs/fusefs
          deny: [{pkg: github.com/crfs/crfs, desc: "the mount's side imports only the RPC layer and the base"}]
        store-side:
          list-mode: lax
          files:
            - "${base-path}/internal/store/**"
            - "${base-path}/persist/**"
            - "${base-path}/server/**"
            - "!$test"
          allow:
            - github.com/crfs/crfs/internal/sys
            - github.com/crfs/crfs/internal/vfs
            - github.com/crfs/crfs/bufpool
            - github.com/crfs/crfs/internal/rpc
            - github.com/crfs/crfs/rpcrdma
            - github.com/crfs/crfs/pincache
            - github.com/crfs/crfs/internal/store
            - github.com/crfs/crfs/persist
            - github.com/crfs/crfs/server
          deny: [{pkg: github.com/crfs/crfs, desc: "the store's side imports only the RPC layer and the base"}]
        programs:
          files:
            - "${base-path}/internal/cli/**"
            - "${base-path}/cmd/**"
            - "${base-path}/bench/**"
            - "!$test"
          deny:
            - {pkg: github.com/crfs/crfs/internal/testenv, desc: "only tests use it"}
        below-client:
          files:
            - "${base-path}/internal/mount/**"
            - "!$test"
          deny:
            - {pkg: github.com/crfs/crfs/client, desc: "it is built on internal/mount"}
            - {pkg: github.com/crfs/crfs/fusefs, desc: "it is built on internal/mount"}
        below-fusefs:
          files:
            - "${base-path}/client/**"
            - "!$test"
          deny:
            - {pkg: github.com/crfs/crfs/fusefs, desc: "it is built on client"}
        below-server:
          files:
            - "${base-path}/internal/store/**"
            - "!$test"
          deny:
            - {pkg: github.com/crfs/crfs/server, desc: "it is built on internal/store"}
        below-persist:
          files:
            - "${base-path}/internal/store/btree/**"
            - "${base-path}/internal/store/failover/**"
            - "${base-path}/internal/store/journal/**"
            - "${base-path}/internal/store/medium/**"
            - "${base-path}/internal/store/mirror/**"
            - "${base-path}/internal/store/zones/**"
            - "!$test"
          deny:
            - {pkg: github.com/crfs/crfs/persist, desc: "this package must work without a namespace"}
        persist:
          list-mode: lax
          files:
            - "${base-path}/persist/**"
            - "${base-path}/internal/store/btree/**"
            - "${base-path}/internal/store/journal/**"
            - "${base-path}/internal/store/medium/**"
            - "${base-path}/internal/store/zones/**"
            - "!$test"
          allow:
            - github.com/crfs/crfs/internal/sys
            - github.com/crfs/crfs/internal/vfs
            - github.com/crfs/crfs/bufpool
            - github.com/crfs/crfs/internal/store/btree
            - github.com/crfs/crfs/internal/store/journal
            - github.com/crfs/crfs/internal/store/medium
            - github.com/crfs/crfs/internal/store/zones
            - github.com/crfs/crfs/persist
          deny: [{pkg: github.com/crfs/crfs, desc: "the store imports only its own parts, its medium and the base"}]
        no-wire:
          files:
            - "${base-path}/internal/mount/engine/**"
            - "${base-path}/internal/mount/catalog/**"
            - "${base-path}/internal/store/checkpoint/**"
            - "!$test"
          deny:
            - {pkg: github.com/crfs/crfs/internal/rpc, desc: "this package is the same for every protocol"}
            - {pkg: github.com/crfs/crfs/rpcrdma, desc: "this package is the same for every protocol"}
        cmdline:
          files:
            - "${base-path}/internal/cli/cmdline/**"
            - "!$test"
          deny:
            - {pkg: github.com/crfs/crfs/persist, desc: "every program uses cmdline, with or without a store"}
            - {pkg: github.com/crfs/crfs/server, desc: "every program uses cmdline, with or without a store"}
    revive:
      rules:
        - name: exported
          arguments: [disableChecksOnMethods, disableStutteringCheck]
        - name: package-comments
        - name: indent-error-flow
        - name: superfluous-else
        - name: unreachable-code
formatters:
  enable: [gofmt]
issues:
  max-issues-per-linter: 0
  max-same-issues: 0
