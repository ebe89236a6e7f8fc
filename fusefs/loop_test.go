package fusefs

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/crfs/crfs/internal/mount/dirfs"
	"github.com/crfs/crfs/internal/mount/engine"
	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/internal/testenv/rig"
	"github.com/crfs/crfs/internal/vfs"
)

// mountThrough mounts a directory as wrap presents it, until the test ends.
func mountThrough(t *testing.T, wrap func(vfs.FS) vfs.FS) (s *Server, beneath string) {
	beneath = testenv.TmpfsDir(t)
	tree, err := dirfs.Open(beneath)
	must(t, err)
	e, err := engine.New(wrap(tree), engine.Config{PoolBytes: 8 << 20, ChunkBytes: 64 << 10, Workers: 2, Logger: quiet})
	must(t, err)
	s, err = mount(rig.MountPoint(t), e, Options{Logger: quiet})
	must(t, err)
	t.Cleanup(func() { must(t, errors.Join(s.Unmount(), e.Close(), tree.Close())) })
	return s, beneath
}

// abort fails every call on the mount, as "umount --force" does.
func abort(s *Server) { _ = unix.Unmount(s.mountpoint, unix.MNT_FORCE) } // busy or not

// start makes a call in the background, and returns what waits for its result.
func start(t *testing.T, s *Server, call func() error) (await func() error) {
	result := make(chan error, 1)
	go func() { result <- call() }()
	return func() error {
		t.Helper()
		select {
		case err := <-result:
			return err
		case <-time.After(time.Minute):
			t.Error("a call on the mount hangs")
			abort(s)
			return <-result
		}
	}
}

// unruly gives answers that the kernel does not accept.
type unruly struct{ vfs.FS }

// GetXattr fails with ENOTSUPP, which leaks out of NFS and Lustre.
func (unruly) GetXattr(vfs.Cred, vfs.Handle, string) ([]byte, error) { return nil, syscall.Errno(524) }

func (unruly) ReadLink(vfs.Cred, vfs.Handle) (string, error) {
	return strings.Repeat("x", 100<<10), nil
}

func TestAReplyThatTheKernelRefusesFailsTheCall(t *testing.T) {
	s, beneath := mountThrough(t, func(tree vfs.FS) vfs.FS { return unruly{tree} })
	must(t, os.Symlink("target", filepath.Join(beneath, "link")))
	for name, call := range map[string]func() error{
		"an errno out of range": func() error { _, err := unix.Getxattr(s.mountpoint, "user.a", nil); return err },
		"a reply too long":      func() error { _, err := os.Readlink(filepath.Join(s.mountpoint, "link")); return err },
	} {
		if err := start(t, s, call)(); !errors.Is(err, syscall.EIO) {
			t.Errorf("%s gave %v", name, err)
		}
	}
}

// stalled is a source whose reads wait until resumed is closed.
type stalled struct {
	vfs.FS
	resumed chan struct{}
}

type stalledFile struct {
	vfs.File
	resumed chan struct{}
}

func (s stalled) Open(who vfs.Cred, h vfs.Handle, access vfs.Access) (vfs.File, vfs.Attr, error) {
	file, attr, err := s.FS.Open(who, h, access)
	return stalledFile{file, s.resumed}, attr, err
}

func (f stalledFile) Read(into []byte, offset int64) (int, error) {
	<-f.resumed
	return f.File.Read(into, offset)
}

// stalledMount has every buffer held by a read, and as many reads behind those.
type stalledMount struct {
	*Server
	resume func()
	reads  []func() error
	lock   func() error // it waits for unlock
	unlock func() error
}

func stall(t *testing.T) (m stalledMount) {
	const readers, readBytes = 2 * bulkBuffers, 4096
	resumed := make(chan struct{})
	s, beneath := mountThrough(t, func(tree vfs.FS) vfs.FS { return stalled{tree, resumed} })
	m.Server, m.resume = s, sync.OnceFunc(func() { close(resumed) })
	data := testenv.Bytes(1, readers*readBytes)
	must(t, os.WriteFile(filepath.Join(beneath, "f"), data, 0o644))
	files := make([]*os.File, readers)
	for i := range files {
		var err error
		files[i], err = os.Open(filepath.Join(s.mountpoint, "f"))
		must(t, err)
		t.Cleanup(func() { _ = files[i].Close() }) // it fails after an abort
	}
	t.Cleanup(m.resume)

	holder, waiter := int(files[0].Fd()), int(files[1].Fd())
	must(t, unix.Flock(holder, unix.LOCK_EX))
	m.lock = start(t, s, func() error { return unix.Flock(waiter, unix.LOCK_EX) })
	m.unlock = func() error { return unix.Flock(holder, unix.LOCK_UN) }
	for i, file := range files {
		m.reads = append(m.reads, start(t, s, func() error {
			got := make([]byte, readBytes)
			_, err := file.ReadAt(got, int64(i*readBytes))
			if err == nil && !bytes.Equal(got, data[i*readBytes:][:readBytes]) {
				return fmt.Errorf("read %d gave other bytes", i)
			}
			return err
		}))
	}
	rig.Eventually(t, "every buffer is held", func() bool { return s.Stats().Reads >= bulkBuffers })
	return m
}

func TestRequestsBeyondTheBuffersWaitTheirTurn(t *testing.T) {
	m := stall(t)
	m.resume()
	for _, await := range append(m.reads, m.unlock, m.lock) {
		must(t, await())
	}
}

func TestAbortEndsAMountWhoseBuffersAreAllHeld(t *testing.T) {
	testenv.Root(t)
	m := stall(t)
	before := m.Mounted()
	if abort(m.Server); !before || m.Mounted() {
		t.Errorf("Mounted was %t before the abort, and is %t while its requests still run", before, m.Mounted())
	}
	for _, await := range append(m.reads, m.lock) {
		if err := await(); !errors.Is(err, syscall.ECONNABORTED) && !errors.Is(err, syscall.ENOTCONN) {
			t.Errorf("a call that was aborted gave %v", err)
		}
	}
	m.resume()
	rig.Eventually(t, "the mount is no longer served", func() bool {
		select {
		case <-m.done:
			return true
		default:
			return false
		}
	})
}
