package engine

import (
	"context"
	"testing"

	"github.com/crfs/crfs/internal/mount/dirfs"
	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/internal/vfs"
	"github.com/crfs/crfs/internal/vfs/vfstest"
)

// asFS gives the engine the shape of a source, so that it can be held to the
// same contract.
type asFS struct{ *Engine }

type asFile struct{ *File }

func (fs asFS) Create(who vfs.Cred, dir vfs.Handle, name string, perm uint32, access vfs.Access) (vfs.File, vfs.Entry, error) {
	f, entry, err := fs.Engine.Create(who, dir, name, perm, access)
	return asFile{f}, entry, err
}

func (fs asFS) Open(who vfs.Cred, h vfs.Handle, access vfs.Access) (vfs.File, vfs.Attr, error) {
	f, attr, err := fs.Engine.Open(who, h, access)
	return asFile{f}, attr, err
}

func (fs asFS) Link(who vfs.Cred, h, dir vfs.Handle, name string) (vfs.Entry, error) {
	return fs.Engine.Link(context.Background(), who, h, dir, name)
}

func (fs asFS) Rename(who vfs.Cred, fromDir vfs.Handle, from string, toDir vfs.Handle, to string, mode vfs.RenameMode) error {
	return fs.Engine.Rename(context.Background(), who, fromDir, from, toDir, to, mode)
}

func (f asFile) Read(into []byte, offset int64) (int, error) { return f.ReadAt(into, offset) }

func (f asFile) Close(vfs.Outcome) error { return f.File.Close() }

func (f asFile) Write(batch vfs.Batch) (vfs.Attr, error) {
	if err := batch.Verify(); err != nil {
		return vfs.Attr{}, err
	}
	data := batch.Data
	for _, run := range batch.Runs {
		if err := f.WriteAt(data[:run.Length], run.Offset); err != nil {
			return vfs.Attr{}, err
		}
		data = data[run.Length:]
	}
	return f.Attr()
}

func TestContract(t *testing.T) {
	testenv.Root(t)
	vfstest.Run(t, vfstest.Source{New: func(t *testing.T) vfs.FS {
		tree, err := dirfs.Open(testenv.TmpfsDir(t))
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() {
			if err := tree.Close(); err != nil {
				t.Error(err)
			}
		})
		return asFS{newEngine(t, tree, Config{})}
	}})
}
