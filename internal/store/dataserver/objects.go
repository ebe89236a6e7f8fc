package dataserver

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/crfs/crfs/internal/rpc/crfsproto"
	"github.com/crfs/crfs/internal/vfs"
	"github.com/crfs/crfs/persist"
)

const (
	// fileIDs is how many consecutive IDs share one sparse file of the store.
	fileIDs = 1 << 40
	// maxFresh bounds the IDs kept for a name server that does not ask for them.
	maxFresh = 64 * crfsproto.MaxIDs
)

var root vfs.Cred

// objectStore keeps each object at the offset that its ID gives it. So an object
// costs one extent, and the store's journal, compaction and checker serve as they are.
type objectStore struct {
	store *persist.Store
	fs    persist.Export

	mu      sync.Mutex
	files   map[vfs.ObjectID]persist.File // by their first ID
	fresh   []vfs.ObjectID
	forgot  bool
	firsts  map[vfs.Handle]vfs.ObjectID // of the files
	damaged map[vfs.ObjectID]bool
}

func openObjects(store *persist.Store) (*objectStore, error) {
	fs, err := store.Export(persist.ClusterExport)
	if err != nil {
		return nil, err
	}
	o := &objectStore{store: store, fs: fs, files: map[vfs.ObjectID]persist.File{}, firsts: map[vfs.Handle]vfs.ObjectID{}, damaged: map[vfs.ObjectID]bool{}}
	for page := (vfs.DirPage{}); !page.End; {
		var cookie uint64
		if n := len(page.Entries); n > 0 {
			cookie = page.Entries[n-1].Cookie
		}
		if page, err = fs.ReadDir(root, fs.Root(), cookie, crfsproto.MaxDirEntries); err != nil {
			return nil, err
		}
		for _, entry := range page.Entries {
			if first, err := strconv.ParseUint(entry.Name, 16, 64); err == nil {
				if _, _, err := o.find(vfs.ObjectID(first), true); err != nil {
					return nil, err
				}
			}
		}
	}
	return o, nil
}

// find returns the file in which an object lies, and its offset there.
func (o *objectStore) find(id vfs.ObjectID, create bool) (file persist.File, offset int64, err error) {
	first := id - id%fileIDs
	o.mu.Lock()
	defer o.mu.Unlock()
	file, known := o.files[first]
	switch {
	case known:
	case !create:
		err = vfs.ErrNoObject
	default:
		if file, err = o.open(first); err == nil {
			o.files[first] = file
		}
	}
	return file, int64(id-first) * persist.ObjectStride, err
}

func (o *objectStore) open(first vfs.ObjectID) (persist.File, error) {
	name := fmt.Sprintf("%x", first)
	entry, err := o.fs.Lookup(root, o.fs.Root(), name)
	if errors.Is(err, syscall.ENOENT) {
		entry, err = o.fs.Make(root, o.fs.Root(), name, vfs.Spec{Mode: syscall.S_IFREG | 0o600})
	}
	if err != nil {
		return persist.File{}, err
	}
	o.firsts[entry.Handle] = first
	return o.fs.Stateless(root, entry.Handle, vfs.Read|vfs.Write)
}

// wrote notes an object for the name server, which will say if it is garbage.
func (o *objectStore) wrote(id vfs.ObjectID) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if len(o.fresh) == maxFresh {
		o.fresh, o.forgot = nil, true
	}
	o.fresh = append(o.fresh, id)
}

func (o *objectStore) takeFresh() (fresh []vfs.ObjectID, forgot bool) {
	o.mu.Lock()
	defer o.mu.Unlock()
	count := min(len(o.fresh), crfsproto.MaxIDs)
	fresh, forgot, o.fresh, o.forgot = o.fresh[:count:count], o.forgot, o.fresh[count:], false
	return fresh, forgot
}

// remove deletes objects, durably. One that is not here is no error.
func (o *objectStore) remove(ids []vfs.ObjectID) error {
	for _, id := range ids {
		file, offset, err := o.find(id, false)
		if err == nil {
			_, err = file.In(persist.Request{Unstable: true}).Allocate(unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, offset, persist.ObjectStride)
		}
		if err != nil && !errors.Is(err, vfs.ErrNoObject) {
			return fmt.Errorf("delete object %d: %w", id, err)
		}
		o.mu.Lock()
		delete(o.damaged, id)
		o.mu.Unlock()
	}
	if len(ids) == 0 {
		return nil
	}
	return o.store.Sync()
}

// list returns up to count objects, in order, from an ID on.
func (o *objectStore) list(from vfs.ObjectID, count int) (ids []vfs.ObjectID, err error) {
	o.mu.Lock()
	files := maps.Clone(o.files)
	o.mu.Unlock()
	for _, first := range slices.Sorted(maps.Keys(files)) {
		for next := max(from, first) - first; next < fileIDs && len(ids) < count; next++ {
			offset, err := files[first].Find(int64(next)*persist.ObjectStride, unix.SEEK_DATA)
			if errors.Is(err, syscall.ENXIO) {
				break
			} else if err != nil {
				return nil, err
			}
			next = vfs.ObjectID(offset / persist.ObjectStride)
			ids = append(ids, first+next)
		}
	}
	return ids, nil
}
