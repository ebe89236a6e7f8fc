package persist

import (
	"encoding/binary"
	"errors"

	"github.com/crfs/crfs/internal/vfs"
)

type opKind uint8

// The numbers are part of the format.
const (
	opCounters opKind = iota + 1
	opExport
	opInode
	opAttrs
	opDrop
	opLink
	opUnlink
	opMap
	opPunch
	opSetXattr
	opRemoveXattr
	opSession
	opEndSession
	opSlot
	opOpen
	opClose
	opSeal
	opUnseal
	opClone
	opMapObject // only as stored: in memory it is an opMap
	opObject
	opMapFolded // likewise an opMap
)

// op is one primitive change to the state. A journal record is a list of ops
// that apply together, and a metadata snapshot is the shortest list that builds the
// state from nothing. Method code says which fields each kind uses.
type op struct {
	kind         opKind
	ino          uint64
	other        uint64 // a second inode
	export       uint32
	generation   uint32
	fileKind     uint32
	major, minor uint32
	attrs        attrs
	offset, end  int64
	extent       extent
	cookie       int64
	name, value  string
	session      SessionID
	slot         uint32
	sequence     uint64
	openID       uint64
	access       vfs.Access
	outcome      vfs.Outcome
	privileged   uint8 // 1 if root made the call
	time         vfs.Time
	digest       uint64
	copies       []vfs.Copy

	// What was prepared in steps, so that apply need not walk a tree. Recovery has neither.
	members      *members
	pendingClone *pendingClone
}

// Bounds on encoded ops, for making room in the journal before a change.
const (
	maxMapOpBytes  = 56
	maxRecordBytes = 8 << 10 // of a record, less its maps and its one long value
)

var errMalformed = errors.New("malformed operation")

// code encodes or decodes the op: its kind, then its fields in the order below.
// A number is a varint, and a string is its length and then its bytes.
func (o *op) code(c *codec) {
	kind := o.kind
	if kind == opMap && o.extent.object != 0 {
		kind = opMapObject
	} else if kind == opMap && o.extent.folded() {
		kind = opMapFolded
	}
	number(c, &kind)
	number(c, &o.ino)
	switch o.kind = kind; kind {
	case opCounters: // ino is the next inode number, generation the epoch, and sequence the last seal's
		number(c, &o.generation)
		number(c, &o.sequence)
	case opExport: // ino is its root
		number(c, &o.export)
		c.text(&o.name)
	case opInode:
		number(c, &o.export)
		number(c, &o.generation)
		number(c, &o.fileKind)
		number(c, &o.major)
		number(c, &o.minor)
		o.attrs.code(c)
	case opAttrs:
		o.attrs.code(c)
	case opDrop, opUnseal:
	case opLink:
		c.text(&o.name)
		number(c, &o.cookie)
		number(c, &o.other)
	case opUnlink, opRemoveXattr:
		c.text(&o.name)
	case opMap:
		number(c, &o.offset)
		o.extent.code(c)
	case opMapObject:
		number(c, &o.offset)
		o.extent.code(c)
		number(c, &o.extent.object)
		o.kind, c.failed = opMap, c.failed || o.extent.object == 0
	case opMapFolded:
		number(c, &o.offset)
		o.extent.code(c)
		number(c, &o.extent.table)
		o.kind, c.failed = opMap, c.failed || !o.extent.folded()
	case opObject: // ino is its ID, and end its length
		number(c, &o.end)
		c.copies(&o.copies)
	case opPunch:
		number(c, &o.offset)
		number(c, &o.end)
	case opSetXattr:
		c.text(&o.name)
		c.text(&o.value)
	case opSession: // slot is how many it has
		number(c, &o.session)
		number(c, &o.slot)
		c.text(&o.value)
	case opEndSession:
		number(c, &o.session)
		number(c, &o.outcome)
	case opSlot: // ino, generation and fileKind are the result
		number(c, &o.generation)
		number(c, &o.fileKind)
		number(c, &o.session)
		number(c, &o.slot)
		number(c, &o.sequence)
	case opOpen:
		number(c, &o.session)
		number(c, &o.openID)
		number(c, &o.access)
		number(c, &o.privileged)
	case opClose:
		number(c, &o.session)
		number(c, &o.openID)
	case opSeal:
		number(c, &o.sequence)
		number(c, &o.time)
		number(c, &o.digest)
	case opClone: // the copies are numbered from other
		number(c, &o.other)
		number(c, &o.generation)
		number(c, &o.time)
		number(c, &o.privileged)
		number(c, &o.attrs.uid)
		number(c, &o.attrs.gid)
	default:
		c.failed = true
	}
}

func (a *attrs) code(c *codec) {
	number(c, &a.perm)
	number(c, &a.uid)
	number(c, &a.gid)
	number(c, &a.flags)
	number(c, &a.size)
	number(c, &a.atime)
	number(c, &a.mtime)
	number(c, &a.ctime)
	number(c, &a.version)
}

func (e *extent) code(c *codec) {
	number(c, &e.address)
	number(c, &e.runBytes)
	number(c, &e.sum)
	number(c, &e.skip)
	number(c, &e.length)
}

func (o *op) appendTo(encoded []byte) []byte {
	c := codec{bytes: encoded}
	o.code(&c)
	return c.bytes
}

// decodeOps calls visit with each op, which is valid only during the call.
func decodeOps(encoded []byte, visit func(*op) error) error {
	c := codec{bytes: encoded, decoding: true}
	var o op
	for len(c.bytes) > 0 {
		o = op{}
		if o.code(&c); c.failed {
			return errMalformed
		}
		if err := visit(&o); err != nil {
			return err
		}
	}
	return nil
}

// codec appends to bytes, or consumes them, so one description of a layout
// serves both ways and they cannot disagree.
type codec struct {
	bytes    []byte
	decoding bool
	failed   bool
}

func number[T ~uint8 | ~uint16 | ~uint32 | ~uint64 | ~int64](c *codec, field *T) {
	if !c.decoding {
		c.bytes = binary.AppendUvarint(c.bytes, uint64(*field))
		return
	}
	value, length := binary.Uvarint(c.bytes)
	if *field = T(value); length <= 0 || uint64(*field) != value {
		c.failed = true
		return
	}
	c.bytes = c.bytes[length:]
}

func (c *codec) text(field *string) {
	length := uint64(len(*field))
	number(c, &length)
	switch {
	case !c.decoding:
		c.bytes = append(c.bytes, *field...)
	case length > uint64(len(c.bytes)):
		c.failed = true
	default:
		*field, c.bytes = string(c.bytes[:length]), c.bytes[length:]
	}
}

func (c *codec) copies(field *[]vfs.Copy) {
	count := uint64(len(*field))
	if number(c, &count); count > vfs.MaxCopies {
		c.failed = true
		return
	}
	if c.decoding {
		*field = make([]vfs.Copy, count)
	}
	for i := range *field {
		number(c, &(*field)[i].Server)
		number(c, &(*field)[i].ID)
	}
}
