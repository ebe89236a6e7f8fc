package mirror

import (
	"bytes"
	"crypto/rand"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"

	"github.com/crfs/crfs/internal/rpc/xdr"
	"github.com/crfs/crfs/internal/store/medium"
	"github.com/crfs/crfs/internal/vfs"
)

// ID is a random name. Its zero value names nothing.
type ID [16]byte

// NewID returns a name that nothing else has.
func NewID() (id ID) {
	_, _ = rand.Read(id[:]) // it cannot fail
	return id
}

// IsZero reports whether id names nothing.
func (id ID) IsZero() bool { return id == ID{} }

func (id ID) String() string { return hex.EncodeToString(id[:]) }

// Code implements xdr.Message.
func (id *ID) Code(c *xdr.Codec) { c.Fixed(id[:]) }

// Role is what a copy is to its pair.
type Role uint32

// The roles.
const (
	// Unpaired is a medium with no label.
	Unpaired Role = iota
	// Leading is the primary's copy.
	Leading
	// Current is a mirror that was in step when it last heard from its primary.
	Current
	// Stale is a mirror that lacks something, and may be half overwritten.
	Stale
	// Diverged is a primary that ran degraded and was superseded all the same.
	// It may hold the only copy of acknowledged writes, so nothing overwrites it.
	Diverged
)

// Label is what a copy knows of itself.
type Label struct {
	Role Role
	Node ID // this copy
	Pair ID // the store that both copies hold
	// Epoch grows each time another copy becomes the primary.
	Epoch uint64
	// Mirror is, on a Leading copy, the one that its fences wait for.
	Mirror ID
	// SizeBytes is how much of the medium is mirrored.
	SizeBytes int64
	// Arbitrated says that etcd has the last word on the roles.
	Arbitrated bool
	// Keyed says that the other server has proved the cluster key, and must go on doing so.
	Keyed bool
}

// Degraded reports whether this is a primary that waits for no mirror.
func (l Label) Degraded() bool { return l.Role == Leading && l.Mirror.IsZero() }

func (l Label) String() string {
	var status string
	switch {
	case l.Role == Unpaired:
		return "none"
	case l.Degraded():
		status = "the primary's, and the other is stale"
	case l.Role == Leading:
		status = "the primary's, and the other is current"
	case l.Role == Current:
		status = "the mirror's, and current when it last heard"
	case l.Role == Stale:
		status = "the mirror's, and stale"
	default:
		status = "a superseded primary's, with writes of its own"
	}
	return fmt.Sprintf("this copy is %s (epoch %d)", status, l.Epoch)
}

// A label is kept twice, in slots of 4 KiB, so that neither a torn write nor
// later damage can bring back an older one. A slot is XDR:
//
//	 0  magic "crfs-lb1"     44  pair
//	 8  CRC32C of 12 to 96   60  epoch
//	12  sequence             68  mirror
//	20  role                 84  size
//	24  arbitrated           92  keyed
//	28  node
const (
	labelMagic = medium.LabelMagic
	slotBytes  = medium.LabelBytes / 2
	bodyStart  = 12
	bodyEnd    = 96
)

type slot struct {
	sequence uint64 // 0 if the slot holds no label
	Label
}

func (s *slot) Code(c *xdr.Codec) {
	c.Uint64(&s.sequence)
	xdr.Word(c, &s.Role)
	c.Bool(&s.Arbitrated)
	s.Node.Code(c)
	s.Pair.Code(c)
	c.Uint64(&s.Epoch)
	s.Mirror.Code(c)
	c.Int64(&s.SizeBytes)
	c.Bool(&s.Keyed)
}

func (s slot) encode() []byte {
	b := make([]byte, slotBytes)
	copy(b, labelMagic)
	copy(b[bodyStart:], xdr.Append(nil, &s))
	binary.BigEndian.PutUint32(b[len(labelMagic):], vfs.Sum(b[bodyStart:bodyEnd]))
	return b
}

func decodeSlot(b []byte) (s slot) {
	body := b[bodyStart:bodyEnd]
	if !bytes.HasPrefix(b, []byte(labelMagic)) || binary.BigEndian.Uint32(b[len(labelMagic):]) != vfs.Sum(body) ||
		xdr.Decode(body, &s) != nil || s.Role > Diverged {
		return slot{}
	}
	return s
}

// ErrLabelDamaged means that a copy no longer knows what it is worth.
var ErrLabelDamaged = errors.New("its mirror label is damaged")

// readNewest returns the newer slot and its index.
func readNewest(m medium.Medium) (newest slot, index int, err error) {
	if m.Info().SizeBytes < medium.LabelBytes {
		return slot{}, 0, nil
	}
	b := make([]byte, medium.LabelBytes)
	if err := m.ReadAt(b, 0); err != nil {
		return slot{}, 0, err
	}
	marked := false
	for i := range 2 {
		marked = marked || bytes.HasPrefix(b[i*slotBytes:], []byte(labelMagic))
		if s := decodeSlot(b[i*slotBytes:]); s.sequence > newest.sequence {
			newest, index = s, i
		}
	}
	if marked && newest.sequence == 0 {
		return slot{}, 0, fmt.Errorf("%s: %w; refill it from the other copy after `crfsd demote`, or trust it with `crfsd promote --force`",
			m.Info().Path, ErrLabelDamaged)
	}
	return newest, index, nil
}

// ReadLabel returns a medium's label, which is zero if it has none.
func ReadLabel(m medium.Medium) (Label, error) {
	newest, _, err := readNewest(m)
	return newest.Label, err
}

// WriteLabel durably replaces a medium's label.
func WriteLabel(m medium.Medium, label Label) error {
	newest, index, err := readNewest(m)
	if err != nil && !errors.Is(err, ErrLabelDamaged) {
		return err
	}
	encoded := slot{newest.sequence + 1, label}.encode()
	for _, i := range []int{1 - index, index} {
		if err := m.WriteAt(encoded, int64(i*slotBytes)); err != nil {
			return err
		}
		if err := m.Fence(); err != nil {
			return err
		}
	}
	return nil
}

// CheckUnmirrored returns an error if writing to m without a mirror would mislead
// the other copy, or would trust a copy that was never promoted.
func CheckUnmirrored(m medium.Medium) error {
	label, err := ReadLabel(m)
	path := m.Info().Path
	switch {
	case err != nil || label.Role == Unpaired || label.Degraded():
		return err
	case label.Role == Leading:
		return fmt.Errorf("%s has a mirror: serve it with --mirror, or first run `crfsd detach --store %s`", path, path)
	default:
		return fmt.Errorf("%s is a mirror: serve it with --mirror, or first run `crfsd promote --store %s`", path, path)
	}
}
