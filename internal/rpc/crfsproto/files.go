package crfsproto

import (
	"encoding/binary"

	"github.com/crfs/crfs/internal/rpc/xdr"
	"github.com/crfs/crfs/internal/vfs"
)

// OpenID names an open within its session. The client chooses it, so an OPEN,
// CREATE or CLOSE that is sent again names the same open.
type OpenID uint64

// Create makes a regular file and opens it.
type Create struct {
	ID     OpenID
	At     Name
	Perm   uint32
	Access vfs.Access
}

func (cr *Create) Code(c *xdr.Codec) {
	xdr.Hyper(c, &cr.ID)
	cr.At.Code(c)
	c.Uint32(&cr.Perm)
	xdr.Word(c, &cr.Access)
}

// Open opens a regular file.
type Open struct {
	ID     OpenID
	Handle vfs.Handle
	Access vfs.Access
}

func (o *Open) Code(c *xdr.Codec) {
	xdr.Hyper(c, &o.ID)
	codeHandle(c, &o.Handle)
	xdr.Word(c, &o.Access)
}

// Opened is an open file.
type Opened struct {
	Grant Grant
	Attr  vfs.Attr
}

func (o *Opened) Code(c *xdr.Codec) {
	o.Grant.Code(c)
	(*Attr)(&o.Attr).Code(c)
}

// Close ends an open. One that the server does not know has already ended.
type Close struct {
	ID      OpenID
	Outcome vfs.Outcome
}

func (cl *Close) Code(c *xdr.Codec) {
	xdr.Hyper(c, &cl.ID)
	xdr.Word(c, &cl.Outcome)
}

// Range is bytes of an open file.
type Range struct {
	ID     OpenID
	Offset int64
	Length int // at most vfs.MaxBatchBytes
}

func (r *Range) Code(c *xdr.Codec) {
	xdr.Hyper(c, &r.ID)
	c.Int64(&r.Offset)
	xdr.Word(c, &r.Length)
	if c.Decoding() && r.Length > vfs.MaxBatchBytes {
		c.Fail("a read is too long")
	}
}

// Read asks for bytes of an open file.
type Read struct {
	Range
	// Careful has the server check the stored checksums itself, and so repair
	// or report damage. Otherwise it may send them on unchecked.
	Careful bool
}

func (r *Read) Code(c *xdr.Codec) {
	r.Range.Code(c)
	c.Bool(&r.Careful)
}

// Check is the checksum of the next Length bytes.
type Check struct{ Length, Sum uint32 }

// Checks covers bytes that were read, from first to last.
type Checks []Check

func (cs *Checks) Code(c *xdr.Codec) {
	xdr.Array(c, (*[]Check)(cs), MaxReadRuns, func(c *xdr.Codec, check *Check) {
		c.Uint32(&check.Length)
		c.Uint32(&check.Sum)
	})
}

// Match reports whether the checks cover exactly data, and all hold.
func (cs Checks) Match(data []byte) bool {
	for _, check := range cs {
		if int(check.Length) > len(data) || vfs.Sum(data[:check.Length]) != check.Sum {
			return false
		}
		data = data[check.Length:]
	}
	return len(data) == 0
}

// Data precedes the payload of a READ, which is short only at the end of the file.
type Data struct {
	Checks       Checks
	PayloadBytes int
}

// MaxDataBytes bounds the encoding of a Data.
const MaxDataBytes = 8 + 8*MaxReadRuns

func (d *Data) Code(c *xdr.Codec) {
	d.Checks.Code(c)
	xdr.Word(c, &d.PayloadBytes)
}

// DataAt is the oncrpc.PayloadLocator for the results of READ.
func DataAt(prefix []byte) (offset int, ok bool) {
	if len(prefix) < 4 || binary.BigEndian.Uint32(prefix) != 0 {
		return 0, false
	}
	if offset, ok = skipArray(prefix, 4, 8, MaxReadRuns); !ok {
		return 0, false
	}
	return offset + 4, offset+4 <= len(prefix)
}

// Write precedes the payload of a WRITE, which is durable when it is answered.
type Write struct {
	ID OpenID
	// Careful has the server take the payload into its own memory first, so
	// that a failing medium gives an error and does not break the transfer.
	Careful      bool
	Time         vfs.Time // 0 is now; any other needs WriteTimes
	Runs         []vfs.Run
	PayloadBytes int
}

// The flags of a Write. Nothing can follow a payload, so its time is announced here.
const (
	writeCareful = 1 << iota
	writeTimed
)

func (w *Write) Code(c *xdr.Codec) {
	xdr.Hyper(c, &w.ID)
	var flags uint32
	if w.Careful {
		flags |= writeCareful
	}
	if w.Time != 0 {
		flags |= writeTimed
	}
	if c.Uint32(&flags); c.Decoding() {
		if w.Careful = flags&writeCareful != 0; flags > writeCareful|writeTimed {
			c.Fail("a write has unknown flags")
		}
	}
	if flags&writeTimed != 0 {
		xdr.Hyper(c, &w.Time)
	}
	codeRuns(c, &w.Runs)
	xdr.Word(c, &w.PayloadBytes)
}

func codeRuns(c *xdr.Codec, runs *[]vfs.Run) {
	xdr.Array(c, runs, vfs.MaxBatchRuns, func(c *xdr.Codec, run *vfs.Run) {
		c.Int64(&run.Offset)
		c.Uint32(&run.Length)
		c.Uint32(&run.Sum)
	})
}

// PayloadAt is the oncrpc.PayloadLocator for the arguments of any procedure.
func PayloadAt(procedure uint32, prefix []byte) (offset int, ok bool) {
	const groupsAt = 28
	if Proc(procedure) != ProcWrite {
		return 0, false
	}
	if offset, ok = skipArray(prefix, groupsAt, 4, MaxGroups); !ok {
		return 0, false
	}
	return skipWrite(prefix, offset)
}

// skipWrite returns the offset that follows the Write at offset.
func skipWrite(prefix []byte, offset int) (_ int, ok bool) {
	const idAndFlagsBytes, timeBytes, runBytes = 12, 8, 16
	if len(prefix) < offset+idAndFlagsBytes {
		return 0, false
	}
	if offset += idAndFlagsBytes; binary.BigEndian.Uint32(prefix[offset-4:])&writeTimed != 0 {
		offset += timeBytes
	}
	if offset, ok = skipArray(prefix, offset, runBytes, vfs.MaxBatchRuns); !ok {
		return 0, false
	}
	return offset + 4, offset+4 <= len(prefix)
}

// skipArray returns the offset that follows the counted array at offset.
func skipArray(prefix []byte, offset, elementBytes int, limit uint32) (int, bool) {
	if len(prefix) < offset+4 {
		return 0, false
	}
	count := binary.BigEndian.Uint32(prefix[offset:])
	return offset + 4 + int(count)*elementBytes, count <= limit
}

// Truncate sets the size of an open file.
type Truncate struct {
	ID   OpenID
	Size int64
}

func (t *Truncate) Code(c *xdr.Codec) {
	xdr.Hyper(c, &t.ID)
	c.Int64(&t.Size)
}

// Allocate is fallocate(2).
type Allocate struct {
	ID             OpenID
	Mode           uint32
	Offset, Length int64
}

func (a *Allocate) Code(c *xdr.Codec) {
	xdr.Hyper(c, &a.ID)
	c.Uint32(&a.Mode)
	c.Int64(&a.Offset)
	c.Int64(&a.Length)
}

// Find is lseek(2) with SEEK_DATA or SEEK_HOLE.
type Find struct {
	ID     OpenID
	Offset int64
	Whence int
}

func (f *Find) Code(c *xdr.Codec) {
	xdr.Hyper(c, &f.ID)
	c.Int64(&f.Offset)
	xdr.Word(c, &f.Whence)
}

// Offset is a place in a file.
type Offset int64

func (o *Offset) Code(c *xdr.Codec) { xdr.Hyper(c, o) }

// Lock is an advisory lock.
type Lock vfs.Lock

func (l *Lock) Code(c *xdr.Codec) {
	xdr.Word(c, &l.Type)
	c.Bool(&l.Flock)
	c.Uint64(&l.Owner)
	c.Uint32(&l.PID)
	c.Int64(&l.First)
	c.Int64(&l.Last)
}

// FileLock sets or tests a lock on a file that the session has opened. The
// lock may outlast the open, so the file is named by its grant.
type FileLock struct {
	Grant Grant
	Lock  vfs.Lock
}

func (f *FileLock) Code(c *xdr.Codec) {
	f.Grant.Code(c)
	(*Lock)(&f.Lock).Code(c)
}
