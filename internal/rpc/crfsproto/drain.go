package crfsproto

import (
	"time"

	"github.com/crfs/crfs/internal/rpc/xdr"
)

// The cluster program's procedures for the drain and for verification, for peers
// only. A data server that fails one through no fault of its own answers ErrLater.
const (
	ProcPutPiece Proc = 210 + iota // DrainOrder → Blob, the tag
	ProcSumPiece                   // DrainOrder → Blob, the checksums
	ProcCheck                      // Source → None

	// These go to the name server. Their ID is the ticket of a PUT_PIECE under way.
	ProcMapPiece  // MapRange → Map
	ProcReadPiece // Range → Blob
)

const (
	// MaxBlobBytes bounds a Blob.
	MaxBlobBytes = 256 << 10
	// MaxTagBytes bounds what S3 calls a part.
	MaxTagBytes = 1024
	// A name in a checkpoint, with the copy's directory before it, is shorter than this.
	maxKeyBytes = 2 * maxPathBytes
)

// OrderTimeout is how long a data server works on an order for so many bytes.
func OrderTimeout(bytes int64) time.Duration {
	return time.Minute + time.Duration(bytes>>18)*time.Second
}

// DrainOrder is an order to write or read a range of a file in the drain.
type DrainOrder struct {
	Ticket OpenID
	Order  PieceOrder
}

// PieceOrder has the fields of a drain.Order. It holds no credentials.
type PieceOrder struct {
	Location, Mark string
	Key            string
	Size           int64
	Offset, Length int64
	Upload         string
	Number         int
}

func (p *DrainOrder) Code(c *xdr.Codec) {
	o := &p.Order
	xdr.Hyper(c, &p.Ticket)
	for _, name := range []*string{&o.Location, &o.Mark, &o.Key, &o.Upload} {
		xdr.String(c, name, maxKeyBytes)
	}
	c.Int64(&o.Size)
	c.Int64(&o.Offset)
	c.Int64(&o.Length)
	xdr.Word(c, &o.Number)
}

// Blob is bytes that travel within a reply.
type Blob []byte

func (b *Blob) Code(c *xdr.Codec) { c.Opaque((*[]byte)(b), MaxBlobBytes) }
