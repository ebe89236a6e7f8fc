version: "2"
run:
  build-tags: [guest, compat]
linters:
  default: standard
  enable: [errorlint, misspell, nolintlint, revive, unconvert]
  disable: [govet] # make lint runs go vet itself
  settings:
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
