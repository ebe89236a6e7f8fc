package e2e

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/internal/testenv/rig"
)

// The compiler denies another module every internal name. It gets this one's
// requirements, so that all of them are in the module cache.
func TestAnOutsideModuleServesAndUsesAStore(t *testing.T) {
	const module = "github.com/crfs/crfs"
	root, dir := rig.SourceRoot(t), testenv.Dir(t)
	check(t, os.CopyFS(dir, os.DirFS(filepath.Join(root, "test/testdata/outside"))))
	outside := rig.Launch{Dir: dir, Env: []string{"GOPROXY=off", "GOWORK=off"}}
	outside.Must(t, "cp", filepath.Join(root, "go.mod"), filepath.Join(root, "go.sum"), ".")
	outside.Must(t, "go", "mod", "edit", "-module=example.com/outside", "-require="+module+"@v0.0.0", "-replace="+module+"="+root)
	outside.Must(t, "go", "build", "-o", "outside", ".")
	expectEqual(t, "its output", outside.Must(t, filepath.Join(dir, "outside"), testenv.TmpfsDir(t)), "files\nlocks\ncheckpoints\ndamage\noutage\n")
}
