package drain

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/url"
	"path"
	"slices"
	"strings"
	"syscall"
	"time"
	"unicode/utf8"

	"golang.org/x/sync/errgroup"

	"github.com/crfs/crfs/internal/vfs"
)

// The formats. Each object has the oldest that can hold it, for older servers to read.
const (
	firstFormat  = 1
	listedFormat = 2 // a manifest with Blocks.Listed
)

const (
	// trustedFor spares a store that evicts as fast as it drains a second reading.
	trustedFor    = 10 * time.Minute
	trustedCopies = 1024
)

// Name is a name or a path of any bytes. In JSON, "%" and bytes that are not
// UTF-8 are written as %XX.
type Name string

func (n Name) MarshalText() ([]byte, error) {
	var text []byte
	for rest := string(n); rest != ""; {
		r, size := utf8.DecodeRuneInString(rest)
		if r == '%' || r == utf8.RuneError && size == 1 {
			text = fmt.Appendf(text, "%%%02X", rest[0])
		} else {
			text = append(text, rest[:size]...)
		}
		rest = rest[size:]
	}
	return text, nil
}

func (n *Name) UnmarshalText(text []byte) error {
	name, err := url.PathUnescape(string(text))
	*n = Name(name)
	return err
}

// Entry is one name in a checkpoint.
type Entry struct {
	Path   Name     `json:"path"` // "." is the checkpoint itself
	Mode   uint32   `json:"mode"` // as in stat(2)
	UID    uint32   `json:"uid"`
	GID    uint32   `json:"gid"`
	Atime  vfs.Time `json:"atime_ns"`
	Mtime  vfs.Time `json:"mtime_ns"`
	Size   int64    `json:"size,omitempty"`
	Sum    uint32   `json:"crc32c,omitempty"`
	Target Name     `json:"target,omitempty"`
	Major  uint32   `json:"major,omitempty"`
	Minor  uint32   `json:"minor,omitempty"`
	LinkTo Name     `json:"hard_link_to,omitempty"` // an earlier entry
	Xattrs []Xattr  `json:"xattrs,omitempty"`

	// Write fills in the rest.
	Key    string `json:"key,omitempty"` // only if it does not follow from Path
	Blocks Blocks `json:"blocks,omitzero"`
}

// Xattr is an extended attribute.
type Xattr struct {
	Name  Name   `json:"name"`
	Value []byte `json:"value"`
}

// Blocks locates the checksums of a file of more than one block.
type Blocks struct {
	Offset int64  `json:"offset"`           // in the copy's checksums
	Sum    uint32 `json:"crc32c"`           // of the checksums themselves
	Listed int64  `json:"listed,omitempty"` // how many there are, if blocks of zeros have none
}

func formatOf(entries []Entry) int {
	if slices.ContainsFunc(entries, func(e Entry) bool { return e.Blocks.Listed != 0 }) {
		return listedFormat
	}
	return firstFormat
}

// Type returns the S_IFMT bits of the mode.
func (e Entry) Type() uint32 { return e.Mode & syscall.S_IFMT }

func (e Entry) key(id ID) string {
	return cmp.Or(e.Key, id.dataDir()+"/"+string(e.Path))
}

// Place says where a copy's checkpoint belongs.
type Place struct {
	Export    Name      `json:"export"`
	Path      Name      `json:"path"`
	Ancestors []Entry   `json:"ancestors,omitempty"` // the directories above it, outermost first
	Store     string    `json:"store"`               // the UUID of the store that committed it
	Order     uint64    `json:"order"`               // greater for a later commit
	Committed time.Time `json:"committed"`
	// Unit is the job's own name for a checkpoint that is saved under a hidden one.
	Unit Name `json:"unit,omitempty"`
	// Policies are those of the export's top and of each ancestor, in the checkpoint service's own form.
	Policies []json.RawMessage `json:"policies,omitempty"`
	// Removed is set once the checkpoint is gone, and only its copy is left.
	Removed *Removal `json:"removed,omitempty"`
}

// Removal says when a checkpoint was removed, and spares a listing its manifest.
type Removal struct {
	Time  time.Time `json:"time"`
	UID   uint32    `json:"uid"` // of its owner
	Files int64     `json:"files"`
	Bytes int64     `json:"bytes"`
}

// envelope is the form of a manifest and of a place. Sum covers Content
// without white space, so a changed name or mode is noticed too.
type envelope struct {
	Version int             `json:"crfs_drain"`
	Sum     uint32          `json:"crc32c"`
	Content json.RawMessage `json:"content"`
}

func putJSON[T any](ctx context.Context, d *Drain, key string, format int, value T) error {
	content, err := json.Marshal(value)
	if err != nil {
		return err
	}
	wrapped, err := json.Marshal(envelope{format, vfs.Sum(content), content})
	if err != nil {
		return err
	}
	return d.putSmall(ctx, key, append(wrapped, '\n'))
}

func getJSON[T any](ctx context.Context, d *Drain, key string) (value T, err error) {
	text, err := d.getSmall(ctx, key)
	if errors.Is(err, errNoObject) {
		return value, d.explainMissing(ctx, key)
	}
	if err != nil {
		return value, err
	}
	var wrapped envelope
	err = json.Unmarshal(text, &wrapped)
	if err == nil && wrapped.Version > listedFormat {
		return value, fmt.Errorf("%s has format %d; use a newer crfsd", key, wrapped.Version)
	}
	if err != nil || vfs.Sum(wrapped.Content) != wrapped.Sum || json.Unmarshal(wrapped.Content, &value) != nil {
		return value, fmt.Errorf("%s fails its checksum: %w", key, ErrDamaged)
	}
	return value, nil
}

// Copies returns the IDs of the whole copies.
func (d *Drain) Copies(ctx context.Context) ([]ID, error) {
	objects, err := d.target.list(ctx, "manifests")
	var ids []ID
	for key := range objects {
		if id := ID(strings.TrimSuffix(path.Base(key), ".json")); id.manifestKey() == key {
			ids = append(ids, id)
		}
	}
	return ids, err
}

// Place returns where a copy belongs.
func (d *Drain) Place(ctx context.Context, id ID) (Place, error) {
	place, err := getJSON[Place](ctx, d, id.placeKey())
	if errors.Is(err, ErrDamaged) || errors.Is(err, ErrNoCopy) {
		return getJSON[Place](ctx, d, id.sparePlaceKey())
	}
	return place, err
}

// SetPlace records where a copy belongs.
func (d *Drain) SetPlace(ctx context.Context, id ID, place Place) error {
	if err := putJSON(ctx, d, id.sparePlaceKey(), firstFormat, place); err != nil {
		return err
	}
	return putJSON(ctx, d, id.placeKey(), firstFormat, place)
}

// Manifest returns a copy's entries, each directory before what it holds.
func (d *Drain) Manifest(ctx context.Context, id ID) ([]Entry, error) {
	entries, err := getJSON[[]Entry](ctx, d, id.manifestKey())
	if err != nil {
		return nil, err
	}
	if err := checkEntries(id, entries); err != nil {
		return nil, fmt.Errorf("%s: %w: %w", id.manifestKey(), err, ErrDamaged)
	}
	return entries, nil
}

// checkEntries demands a tree, all of whose names and keys stay inside the copy.
func checkEntries(id ID, entries []Entry) error {
	if len(entries) == 0 || entries[0].Path != "." || entries[0].Type() != syscall.S_IFDIR {
		return errors.New("it does not start with its top directory")
	}
	types := map[Name]uint32{".": syscall.S_IFDIR}
	for i, entry := range entries[1:] {
		name := string(entry.Path)
		_, repeated := types[entry.Path]
		inside := name == path.Clean(name) && path.Base(name) != ".." && types[Name(path.Dir(name))] == syscall.S_IFDIR
		linkable := entry.LinkTo == "" || types[entry.LinkTo] == entry.Type() && entry.Type() != syscall.S_IFDIR
		if repeated || !inside || !linkable || entry.Size < 0 || entry.Key != "" && entry.Key != otherKey(id, i+1) {
			return fmt.Errorf("the entry %q has no place in the tree", name)
		}
		types[entry.Path] = entry.Type()
	}
	return nil
}

func otherKey(id ID, index int) string { return fmt.Sprintf("%s/%d", id.otherDir(), index) }

// Confirm returns a copy's entries if the drain still has each file whole. It
// reads them through, so many at once, unless it has just done so.
func (d *Drain) Confirm(ctx context.Context, id ID, parallel int) ([]Entry, error) {
	entries, err := d.Manifest(ctx, id)
	if err != nil {
		return nil, err
	}
	if err := d.checkSizes(ctx, id, entries); err != nil {
		return nil, err
	}
	if at, known := d.readThrough.Get(id); known && time.Since(at) < trustedFor {
		return entries, nil
	}
	files, ctx := errgroup.WithContext(ctx)
	files.SetLimit(parallel + Lanes*d.count)
	for _, entry := range entries {
		if entry.Type() == syscall.S_IFREG {
			files.Go(func() error { return cmp.Or(ctx.Err(), d.Verify(ctx, entry.Origin(id), func(int64) {})) })
		}
	}
	if err := files.Wait(); err != nil {
		return nil, err
	}
	d.readThrough.Add(id, time.Now())
	return entries, nil
}

func (d *Drain) checkSizes(ctx context.Context, id ID, entries []Entry) error {
	sizes := map[string]int64{}
	for _, dir := range []string{id.dataDir(), id.otherDir()} {
		found, err := d.target.list(ctx, dir)
		if err != nil {
			return err
		}
		maps.Copy(sizes, found)
	}
	for _, entry := range entries {
		if entry.Type() != syscall.S_IFREG {
			continue
		}
		if size, found := sizes[entry.key(id)]; !found || size != entry.Size {
			return fmt.Errorf("%s is missing or has another size: %w", entry.key(id), ErrDamaged)
		}
		if _, err := d.freshBlockSums(ctx, entry.Origin(id)); err != nil {
			return err
		}
	}
	return nil
}
