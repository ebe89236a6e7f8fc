// Package crfsproto holds the messages of CRFS, the ONC RPC program that adds
// what NFSv3 lacks: sessions with exactly-once replay, open files, locks,
// extended attributes, checksummed vectored I/O and direct placement.
//
// A connection starts with HELLO and ATTACH, which bind it to a session of one
// export. Every message then has the same frame:
//
//	call   | session | slot | sequence | uid | gid | groups<> | arguments... |
//	reply  | 0 | results... |
//	       | errno | kind | message<> |
//
// Each message's Code method is its layout, field by field.
package crfsproto

import (
	"github.com/crfs/crfs/internal/rpc/oncrpc"
	"github.com/crfs/crfs/internal/rpc/xdr"
	"github.com/crfs/crfs/internal/vfs"
)

// The program's number, from the range that RFC 5531 leaves to users, and its version.
const (
	Program = 0x2c524653
	Version = 1
)

// Proc is a procedure number.
type Proc uint32

// The procedures, each with its arguments and results.
const (
	ProcNull Proc = iota

	ProcHello   // Hello → Challenge
	ProcAttach  // Attach → Attached
	ProcReclaim // Reclaim → Reclaimed
	ProcRenew   // None → None
	ProcDetach  // None → None
	ProcStatus  // None → Status

	ProcStatFS   // None → Usage
	ProcGetAttr  // Target → Attr
	ProcSetAttr  // SetAttr → Attr
	ProcLookup   // Name → Entry
	ProcReadDir  // ReadDir → DirPage
	ProcReadLink // Target → Bytes
	ProcMake     // Make → Entry
	ProcLink     // Link → Entry
	ProcUnlink   // Name → None
	ProcRmdir    // Name → None
	ProcRename   // Rename → None

	ProcGetXattr    // Name → Bytes
	ProcSetXattr    // SetXattr → None
	ProcListXattr   // Target → Names
	ProcRemoveXattr // Name → None

	ProcCreate   // Create → Opened
	ProcOpen     // Open → Opened
	ProcClose    // Close → None
	ProcRead     // Read → Data, and a payload
	ProcWrite    // Write, and a payload → Attr
	ProcTruncate // Truncate → Attr
	ProcAllocate // Allocate → Attr
	ProcFind     // Find → Offset
	ProcSetLock  // FileLock → None
	ProcTestLock // FileLock → Lock

	ProcLease   // Want → Lease
	ProcPublish // Publish → Published
	ProcLocate  // Locate → Located
	ProcRelease // Release → None

	// These need the feature Objects.
	ProcPlace         // Server → Placing; the argument is the caller's own node's, or 0
	ProcAddress       // Server → Address
	ProcPublishObject // PublishObject → Attr
	ProcMap           // MapRange → Map
	ProcProtection    // OpenFile → Protection
)

// Procedure returns the full name of p.
func (p Proc) Procedure() oncrpc.Procedure {
	return oncrpc.Procedure{Program: Program, Version: Version, Number: uint32(p)}
}

// Limits that both ends keep.
const (
	Slots          = 64    // changes that one session may have in flight
	MaxGroups      = 65536 // supplementary groups of one caller, as in Linux
	MaxDirEntries  = 512   // in one DirPage
	MaxReclaims    = 256   // opens, and locks, in one Reclaim
	MaxConnLeases  = 32    // leases that one connection may hold
	MaxReadRuns    = 128   // checksums in one Data or Located
	MaxText        = 400   // bytes of a message for people
	MaxXattrsBytes = 128 << 10
)

// Header starts the arguments of every procedure but NULL.
type Header struct {
	Session uint64 // 0 in HELLO and ATTACH
	// A change holds a slot until it is answered, and carries that slot's next
	// sequence number, from 1. Both are 0 in a call that may safely run twice.
	Slot     uint32
	Sequence uint64
	Who      vfs.Cred
}

func (h *Header) Code(c *xdr.Codec) {
	c.Uint64(&h.Session)
	c.Uint32(&h.Slot)
	c.Uint64(&h.Sequence)
	c.Uint32(&h.Who.UID)
	c.Uint32(&h.Who.GID)
	xdr.Array(c, &h.Who.Groups, MaxGroups, (*xdr.Codec).Uint32)
	if c.Decoding() && h.Slot >= Slots {
		c.Fail("the slot is out of range")
	}
}
