package persist

import (
	"errors"

	"github.com/crfs/crfs/internal/vfs"
)

// Renaming is a rename that has been made.
type Renaming struct {
	Export Export
	Who    vfs.Cred
	Dir    vfs.Handle // where Entry now is
	Name   string
	Entry  vfs.Entry
}

// Hooks are the methods of a [Tier] as functions, which may call the store. Any may be nil.
//
// Deprecated: Use [Store.SetTier] and [Export.RenameEntry].
type Hooks struct {
	// Renamed runs before a rename returns, for a duplicate request too.
	Renamed         func(Renaming)
	ReadEvicted     func(origin, into []byte, offset int64) error
	NextEvictedData func(origin []byte, offset int64) int64
	Full            func(e Export, wantBytes int64, overQuota bool) bool
	Damaged         func(e Export, h vfs.Handle)
}

// SetHooks replaces the tier with hooks.
func (s *Store) SetHooks(hooks Hooks) { s.SetTier(hookTier{s, hooks}) }

// hookTier's zero value is the tier of a store that has none.
type hookTier struct {
	store *Store
	hooks Hooks
}

func (t hookTier) ReadEvicted(origin, into []byte, offset int64) error {
	if t.hooks.ReadEvicted == nil {
		return errors.New("the server has no drain")
	}
	return t.hooks.ReadEvicted(origin, into, offset)
}

func (t hookTier) NextEvictedData(origin []byte, offset int64) int64 {
	if t.hooks.NextEvictedData == nil {
		return offset
	}
	return t.hooks.NextEvictedData(origin, offset)
}

func (t hookTier) Full(short Shortage) bool {
	return t.hooks.Full != nil && t.hooks.Full(Export{store: t.store, export: short.export}, short.WantBytes, short.OverQuota)
}

func (hookTier) ReadCopy(vfs.Handle, []byte, int64) bool { return false }

func (t hookTier) Damaged(h vfs.Handle, _ int64) {
	if t.hooks.Damaged != nil {
		e, _ := t.store.ExportOf(h) // the store made the handle, and drops no export
		t.hooks.Damaged(e, h)
	}
}
