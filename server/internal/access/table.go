package access

import (
	"hash/fnv"
	"sync/atomic"
	"syscall"

	"github.com/crfs/crfs/internal/vfs"
	"github.com/crfs/crfs/persist"
)

// Export is a tree of the store and its rules, which may change at any time.
type Export struct {
	Name string
	FS   persist.Export
	// FSID is how NFS clients tell filesystems apart. They fail if it changes.
	FSID uint64

	Meter         Meter
	QuotaRefusals atomic.Uint64

	rules     atomic.Pointer[Rules]
	withdrawn atomic.Bool
}

// Rules returns those in force, which the caller must not change.
func (e *Export) Rules() *Rules { return e.rules.Load() }

// Table is all that a server offers. Once it is set, it is never empty.
type Table struct {
	offered atomic.Pointer[[]*Export]
	known   map[string]*Export // withdrawn ones too, so that their sessions can resume if they return
}

// Prepare returns an export that is not offered until Offer. Only one caller at a
// time may use these two methods.
func (t *Table) Prepare(store *persist.Store, name string) (*Export, error) {
	if e := t.known[name]; e != nil {
		return e, nil
	}
	tree, err := store.Export(name)
	if err != nil {
		return nil, err
	}
	hash := fnv.New64a()
	hash.Write([]byte(store.Info().UUID + "/" + name))
	if t.known == nil {
		t.known = map[string]*Export{}
	}
	t.known[name] = &Export{Name: name, FS: tree, FSID: hash.Sum64()}
	return t.known[name], nil
}

// Offer gives prepared exports their rules, and withdraws all others.
func (t *Table) Offer(all []Rules) {
	var offered []*Export
	stays := map[string]bool{}
	for _, rules := range all {
		e := t.known[rules.Name]
		e.rules.Store(&rules)
		offered, stays[e.Name] = append(offered, e), true
	}
	for name, e := range t.known {
		e.withdrawn.Store(!stays[name])
	}
	t.offered.Store(&offered)
}

// All returns the exports on offer, in the order of the configuration.
func (t *Table) All() []*Export { return *t.offered.Load() }

// Find returns the export with exactly this name, or nil.
func (t *Table) Find(name string) *Export {
	for _, e := range t.All() {
		if e.Name == name {
			return e
		}
	}
	return nil
}

// Named finds the export that a client asks for.
func (t *Table) Named(name string) (*Export, error) {
	if e := t.Find(name); e != nil {
		return e, nil
	}
	if name == "" {
		return t.All()[0], nil
	}
	return nil, noSuchExport(name)
}

func noSuchExport(name string) error {
	return vfs.Errorf(syscall.ENOENT, "the server has no export named %q; check the URL against its configuration", name)
}

// Of finds the export that a handle belongs to.
func (t *Table) Of(store *persist.Store, h vfs.Handle) (*Export, error) {
	tree, err := store.ExportOf(h)
	if err != nil {
		return nil, err
	}
	if e := t.Find(tree.Name()); e != nil {
		return e, nil
	}
	return nil, syscall.ESTALE
}
