package dataserver

import (
	"errors"
	"maps"
	"slices"

	"github.com/crfs/crfs/internal/rpc/crfsproto"
	"github.com/crfs/crfs/internal/vfs"
	"github.com/crfs/crfs/persist"
)

// tier notes the objects that a read or the scrub finds damaged, for the name
// server to replace. A data server evicts nothing.
type tier struct{ objects *objectStore }

func (tier) ReadEvicted(_, _ []byte, _ int64) error       { return errors.ErrUnsupported }
func (tier) NextEvictedData(_ []byte, offset int64) int64 { return offset }
func (tier) Full(persist.Shortage) bool                   { return false }
func (tier) ReadCopy(vfs.Handle, []byte, int64) bool      { return false }

func (t tier) Damaged(file vfs.Handle, offset int64) {
	o := t.objects
	o.mu.Lock()
	defer o.mu.Unlock()
	if first, known := o.firsts[file]; known && len(o.damaged) < crfsproto.MaxIDs {
		o.damaged[first+vfs.ObjectID(offset/persist.ObjectStride)] = true
	}
}

func (o *objectStore) listDamaged() []vfs.ObjectID {
	o.mu.Lock()
	defer o.mu.Unlock()
	return slices.Collect(maps.Keys(o.damaged))
}
