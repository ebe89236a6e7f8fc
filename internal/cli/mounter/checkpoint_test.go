package mounter

import (
	"errors"
	"os"
	"syscall"
	"testing"

	"github.com/crfs/crfs/client"
	"github.com/crfs/crfs/internal/vfs"
)

func TestACallStaysWithinTheDirectoryItCameThrough(t *testing.T) {
	dir := t.TempDir()
	err := errors.Join(os.MkdirAll(dir+"/job/1", 0o755), os.MkdirAll(dir+"/job2/1", 0o755), os.Symlink("../job2", dir+"/job/link"))
	c, stackErr := client.Stack(dir, client.Options{})
	who, credErr := vfs.ProcessCred()
	if err := errors.Join(err, stackErr, credErr); err != nil {
		t.Fatal(err)
	}
	defer func() {
		if err := c.Close(); err != nil {
			t.Error(err)
		}
	}()
	e := c.Engine()
	top, err := e.Resolve(who, "/job")
	if err != nil {
		t.Fatal(err)
	}
	for call, want := range map[checkpointCall]error{
		{Dir: "/", MountRoot: "/job"}:               nil,
		{Dir: "/job/1/..", CopyPath: "/job/copy/"}:  nil,
		{Dir: "/job/missing"}:                       syscall.ENOENT,
		{Dir: "/", MountRoot: "/"}:                  syscall.EXDEV,
		{Dir: "/job2/1", MountRoot: "/job2"}:        syscall.EXDEV,
		{Dir: "/job/../job2"}:                       syscall.EXDEV,
		{Dir: "/job/link/1"}:                        syscall.EXDEV,
		{Dir: "/job/1", CopyPath: "/job2/copy"}:     syscall.EXDEV,
		{Dir: "/job/1", CopyPath: "/job/link/copy"}: syscall.EXDEV,
		{Dir: "/job/1", CopyPath: "/job"}:           syscall.EXDEV,
	} {
		if err := call.confine(e, who, top.Handle); !errors.Is(err, want) {
			t.Errorf("%q to %q gave %v, want %v", call.Dir, call.CopyPath, err, want)
		}
	}
}
