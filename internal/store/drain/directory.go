package drain

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// partsDir holds the files that are being written.
const partsDir = "parts"

// directory is a target on a mounted filesystem. It opens its path for each
// call, so it follows a filesystem that is mounted again, and it never creates
// that path: an empty drain in place of an absent one would hide checkpoints.
type directory struct {
	path    string
	writing sync.Map   // the names in partsDir of the puts under way
	making  sync.Mutex // keeps a put out of a shared directory until that is durable
}

func openDirectory(location string) (target, string, error) {
	absolute, err := filepath.Abs(location)
	return &directory{path: absolute}, absolute, err
}

// within runs call on the directory that holds key, and key's name there. A
// copy's files belong to their user, so links in it may not lead out of it.
func (d *directory) within(key string, create bool, call func(root *os.Root, name string) error) (err error) {
	root, err := os.OpenRoot(d.path)
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ENOTDIR) {
		return ErrNoDirectory
	}
	names := strings.SplitN(key, "/", 3)
	for depth := 0; err == nil && depth < len(names)-1; depth++ {
		outer := root
		if create && depth == 0 {
			d.making.Lock()
			err = makeDir(outer, names[depth], 0o755)
			d.making.Unlock()
		} else if create {
			// Only the owner of a copy may enter it, since the directories
			// that guarded the checkpoint are not above it here.
			err = makeDir(outer, names[depth], 0o700)
		}
		if err == nil {
			root, err = outer.OpenRoot(names[depth])
		}
		_ = outer.Close() // it is only a path
	}
	if err != nil {
		return err
	}
	defer func() { _ = root.Close() }()
	return call(root, names[len(names)-1])
}

func makeDir(root *os.Root, name string, perm fs.FileMode) error {
	err := root.Mkdir(name, perm)
	if errors.Is(err, fs.ErrExist) {
		return nil
	}
	if err != nil {
		return err
	}
	return syncPath(root, ".")
}

func syncPath(root *os.Root, name string) error {
	file, err := root.OpenFile(name, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return err
	}
	return errors.Join(file.Sync(), file.Close())
}

func (*directory) canHold(string) bool { return true }

func (*directory) shape(int64) shape {
	return shape{leastBytes: blockBytes, mostBytes: 64 << 20, streams: 1, sparse: true}
}

// begin makes a file in partsDir. No other host creates one, so one that sees
// another directory at this path can write nothing.
func (d *directory) begin(context.Context, string, bool) (string, error) {
	part := rand.Text()
	d.writing.Store(part, nil)
	err := d.within(partsDir+"/"+part, true, func(parts *os.Root, name string) error {
		file, err := parts.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
		if err != nil {
			return err
		}
		return file.Close()
	})
	if err != nil {
		d.writing.Delete(part)
	}
	return part, err
}

func (d *directory) putPiece(ctx context.Context, order Order, content io.ReaderAt) (string, error) {
	return "", d.within(partsDir+"/"+order.Upload, false, func(parts *os.Root, name string) error {
		file, err := parts.OpenFile(name, os.O_WRONLY, 0)
		if err != nil {
			return err
		}
		if err = copySparsely(ctx, file, order, content); err == nil {
			err = file.Sync()
		}
		// Advice only: the check that follows should read the medium, not the cache.
		_ = unix.Fadvise(int(file.Fd()), order.Offset, order.Length, unix.FADV_DONTNEED)
		return errors.Join(err, file.Close())
	})
}

// complete gives an object its name only once it is whole and durable. What it
// replaces may be the only copy of an evicted file: a deposed primary can still
// be at work on a copy that its successor has finished.
func (d *directory) complete(_ context.Context, whole Order, _ map[int]string) error {
	defer d.writing.Delete(whole.Upload)
	return d.within(partsDir+"/"+whole.Upload, false, func(parts *os.Root, part string) error {
		return d.within(whole.Key, true, func(root *os.Root, name string) error { return move(parts, part, root, name) })
	})
}

func (d *directory) abort(_ context.Context, whole Order) {
	defer d.writing.Delete(whole.Upload)
	_ = d.within(partsDir+"/"+whole.Upload, false, (*os.Root).Remove) // or else sweep will
}

// move durably renames a file from one root into another.
func move(from *os.Root, part string, to *os.Root, name string) error {
	if err := to.MkdirAll(path.Dir(name), 0o700); err != nil {
		return err
	}
	if info, err := to.Lstat(name); err == nil && info.IsDir() {
		if err := to.RemoveAll(name); err != nil {
			return err
		}
	}
	source, err := openDir(from, ".")
	if err != nil {
		return err
	}
	defer func() { _ = source.Close() }() // nothing in it need last
	dir, err := openDir(to, path.Dir(name))
	if err != nil {
		return err
	}
	if err = unix.Renameat(int(source.Fd()), part, int(dir.Fd()), path.Base(name)); err == nil {
		err = dir.Sync()
	}
	return errors.Join(err, dir.Close())
}

func openDir(root *os.Root, name string) (*os.File, error) {
	return root.OpenFile(name, os.O_RDONLY|syscall.O_DIRECTORY, 0)
}

func (d *directory) sweep(context.Context) error {
	err := d.within(partsDir+"/.", false, func(parts *os.Root, _ string) error {
		dir, err := openDir(parts, ".")
		if err != nil {
			return err
		}
		names, err := dir.Readdirnames(0)
		for _, name := range names {
			if _, live := d.writing.Load(name); !live {
				err = cmp.Or(err, parts.RemoveAll(name))
			}
		}
		return errors.Join(err, dir.Close())
	})
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}

func copySparsely(ctx context.Context, file *os.File, order Order, content io.ReaderAt) error {
	end := order.end()
	buffer := make([]byte, min(blockBytes, order.Length))
	for offset := order.Offset; offset < end; {
		if offset = skipHole(content, offset, order.Size); offset >= end {
			break
		}
		block := buffer[:min(blockBytes, end-offset)]
		if count, err := content.ReadAt(block, offset); count < len(block) || ctx.Err() != nil {
			return cmp.Or(ctx.Err(), err)
		}
		if !isZero(block) {
			if _, err := file.WriteAt(block, offset); err != nil {
				return err
			}
		}
		offset += int64(len(block))
	}
	if end < order.Size {
		return nil
	}
	return file.Truncate(end)
}

// section is part of an open file.
type section struct {
	*io.SectionReader
	file *os.File
}

func (s section) Close() error { return s.file.Close() }

func (s section) NextData(offset int64) int64 {
	_, start, _ := s.Outer()
	next, err := s.file.Seek(start+offset, unix.SEEK_DATA)
	switch {
	case errors.Is(err, syscall.ENXIO):
		return math.MaxInt64
	case err != nil:
		return offset
	}
	return next - start
}

func (d *directory) get(_ context.Context, key string, offset, length int64) (io.ReadCloser, error) {
	var file *os.File
	err := d.within(key, false, func(root *os.Root, name string) error {
		info, err := root.Lstat(name)
		if err == nil && !info.Mode().IsRegular() {
			return fs.ErrNotExist
		}
		if err == nil {
			file, err = root.OpenFile(name, os.O_RDONLY|syscall.O_NONBLOCK, 0)
		}
		return err
	})
	if errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("%s: %w", key, errNoObject)
	}
	if err != nil {
		return nil, err
	}
	if length < 0 {
		length = math.MaxInt64 - offset
	}
	return section{io.NewSectionReader(file, offset, length), file}, nil
}

func (d *directory) list(_ context.Context, dir string) (map[string]int64, error) {
	sizes := map[string]int64{}
	err := d.within(dir+"/.", false, func(root *os.Root, _ string) error { return listInto(sizes, root, dir, ".") })
	if errors.Is(err, fs.ErrNotExist) && len(sizes) == 0 {
		return sizes, nil
	}
	return sizes, err
}

// listInto does not use io/fs, which refuses names that are not UTF-8.
func listInto(sizes map[string]int64, root *os.Root, prefix, dir string) error {
	file, err := openDir(root, dir)
	if err != nil {
		return err
	}
	infos, err := file.Readdir(0)
	if err = errors.Join(err, file.Close()); err != nil {
		return err
	}
	for _, info := range infos {
		if name := path.Join(dir, info.Name()); info.Mode().IsRegular() {
			sizes[prefix+"/"+name] = info.Size()
		} else if info.IsDir() {
			if err := listInto(sizes, root, prefix, name); err != nil {
				return err
			}
		}
	}
	return nil
}

func (d *directory) remove(_ context.Context, key string) error {
	err := d.within(key, false, func(root *os.Root, name string) error {
		return errors.Join(root.RemoveAll(name), syncPath(root, "."))
	})
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}

func (d *directory) finish(dir string, entries []Entry) error {
	return d.within(dir+"/.", true, func(root *os.Root, _ string) error {
		for _, entry := range entries[1:] {
			var err error
			switch entry.Type() {
			case syscall.S_IFDIR:
				err = root.Mkdir(string(entry.Path), 0o700)
			case syscall.S_IFLNK:
				err = ignoreUnsupported(root.Symlink(string(entry.Target), string(entry.Path)))
			}
			if err != nil && !errors.Is(err, fs.ErrExist) {
				return err
			}
		}
		// The top comes last: until then no user can reach what is being changed.
		for _, entry := range slices.Backward(entries) {
			if err := applyAttrs(root, entry); err != nil {
				return err
			}
		}
		return nil
	})
}

// applyAttrs gives a file its owner, mode and times. The server's access stays, and
// no set-id bit is copied.
func applyAttrs(root *os.Root, entry Entry) error {
	name, perm := string(entry.Path), fs.FileMode(entry.Mode&0o777)|0o400
	switch entry.Type() {
	case syscall.S_IFDIR:
		if perm |= 0o700; name == "." {
			perm = 0o700
		}
	case syscall.S_IFREG:
	default:
		return nil
	}
	return errors.Join(
		ignoreUnsupported(root.Chmod(name, perm)),
		ignoreUnsupported(root.Chtimes(name, time.Unix(0, int64(entry.Atime)), time.Unix(0, int64(entry.Mtime)))),
		ignoreUnsupported(root.Lchown(name, int(entry.UID), int(entry.GID))),
		syncPath(root, name))
}

// ignoreUnsupported drops a refusal of what the manifest records anyway.
func ignoreUnsupported(err error) error {
	if errors.Is(err, syscall.EPERM) || errors.Is(err, syscall.EINVAL) || errors.Is(err, errors.ErrUnsupported) {
		return nil
	}
	return err
}
