package mirror

import (
	"context"
	"encoding/binary"
	"errors"
	"sync/atomic"

	"github.com/crfs/crfs/internal/rpc/oncrpc"
	"github.com/crfs/crfs/internal/rpc/xdr"
	"github.com/crfs/crfs/internal/store/medium"
)

// Program is the ONC RPC program that the two servers of a pair speak.
const Program = 0x2c52464d

const version = 1

// Every result begins with a string, which is empty on success and otherwise
// says what is wrong and ends the result.
//
//	procedure   arguments        results
//	ping
//	probe                        Peer
//	vouch       token
//	hello       hello            helloReply
//	mark        role
//	expose      window's index   grant
//	write       write, payload
//	flush       ranges
//	sums        seed, ranges     a checksum for each range
//	read        range            payload
//	format                       the newest format of a store that it opens
//	prove       proof            proof
//
// From mark to read, they need a connection that hello has admitted; from expose
// on, one that has also made its mark. The first release has neither format nor prove.
const (
	procPing = iota
	procProbe
	procVouch
	procHello
	procMark
	procExpose
	procWrite
	procFlush
	procSums
	procRead
	procFormat
	procProve
)

const (
	// pieceBytes bounds a payload, and is the unit of comparing.
	pieceBytes = 1 << 20
	// windowBytes is how much one key opens. Windows are registered as they are
	// first written, so that a large medium does not stall a new connection.
	windowBytes = 128 << 20

	maxFlushRanges = 1024
	maxSumRanges   = 16
	maxReasonBytes = 400
)

type word uint32

func (w *word) Code(c *xdr.Codec) { xdr.Word(c, w) }

// Peer is what a server tells anyone about its copy.
type Peer struct {
	Node      ID
	Role      Role
	SizeBytes int64 // of its medium
}

// Code implements xdr.Message.
func (p *Peer) Code(c *xdr.Codec) {
	p.Node.Code(c)
	xdr.Word(c, &p.Role)
	c.Int64(&p.SizeBytes)
}

type hello struct {
	token, node, pair ID
	epoch             uint64
	sizeBytes, align  int64
	arbitrated        bool
}

func (h *hello) Code(c *xdr.Codec) {
	h.token.Code(c)
	h.node.Code(c)
	h.pair.Code(c)
	c.Uint64(&h.epoch)
	c.Int64(&h.sizeBytes)
	c.Int64(&h.align)
	c.Bool(&h.arbitrated)
}

type helloReply struct {
	superseded bool // the caller's epoch is over, and nothing else is set
	node       ID
	related    bool // the copy has held this store before
	whole      bool // the copy was in step when it last heard
	exposable  bool
	persists   bool // its windows take a persistent FLUSH
}

func (w *helloReply) Code(c *xdr.Codec) {
	c.Bool(&w.superseded)
	w.node.Code(c)
	c.Bool(&w.related)
	c.Bool(&w.whole)
	c.Bool(&w.exposable)
	c.Bool(&w.persists)
}

// grant is a window, or has no length if the mirror could not register it.
type grant struct{ oncrpc.Remote }

func (g *grant) Code(c *xdr.Codec) {
	c.Uint32(&g.Key)
	c.Uint64(&g.Addr)
	c.Uint32(&g.Length)
}

// windowAt returns what the window with an index covers. None covers the label.
func windowAt(index word, sizeBytes int64) medium.Range {
	start := max(int64(index)*windowBytes, medium.LabelBytes)
	return medium.Range{Offset: start, Length: min((int64(index)+1)*windowBytes, sizeBytes) - start}
}

type write struct {
	offset int64
	pad    bool // as WriteAt does; otherwise exactly these bytes change
	length uint32
}

const writeArgsBytes = 16

func (w *write) Code(c *xdr.Codec) {
	c.Int64(&w.offset)
	c.Bool(&w.pad)
	c.Uint32(&w.length)
}

type span medium.Range

func (s *span) Code(c *xdr.Codec) { codeRange(c, (*medium.Range)(s)) }

func codeRange(c *xdr.Codec, r *medium.Range) {
	c.Int64(&r.Offset)
	c.Int64(&r.Length)
}

type flush []medium.Range

func (f *flush) Code(c *xdr.Codec) { xdr.Array(c, (*[]medium.Range)(f), maxFlushRanges, codeRange) }

type sumsArgs struct {
	seed   uint64 // random, so that no file can be made to collide
	ranges []medium.Range
}

func (s *sumsArgs) Code(c *xdr.Codec) {
	c.Uint64(&s.seed)
	xdr.Array(c, &s.ranges, maxSumRanges, codeRange)
}

type checksum [16]byte

type checksums []checksum

func (s *checksums) Code(c *xdr.Codec) {
	xdr.Array(c, (*[]checksum)(s), maxSumRanges, func(c *xdr.Codec, sum *checksum) { c.Fixed(sum[:]) })
}

type result struct {
	reason string
	body   xdr.Message
}

func (r *result) Code(c *xdr.Codec) {
	if xdr.String(c, &r.reason, maxReasonBytes); r.reason == "" {
		r.body.Code(c)
	}
}

func readPayloadAt(results []byte) (offset int, ok bool) {
	return 8, len(results) >= 8 && binary.BigEndian.Uint32(results) == 0
}

var lastXID atomic.Uint32

// Dialer connects to the other server of the pair.
type Dialer func(ctx context.Context) (oncrpc.Conn, error)

// exchange makes a call whose payload fields the caller has set.
func exchange(ctx context.Context, conn oncrpc.Conn, call *oncrpc.Call, number uint32, args, results xdr.Message) error {
	call.Procedure = oncrpc.Procedure{Program: Program, Version: version, Number: number}
	call.XID, call.Args = lastXID.Add(1), xdr.Append(nil, args)
	reply, err := conn.Do(ctx, call)
	if refusal, ok := errors.AsType[oncrpc.Refusal](err); ok && refusal.Code == oncrpc.ProgramUnavailable {
		return errors.New("the other server was not started with --mirror")
	}
	if err != nil {
		return err
	}
	answer := result{body: results}
	if err := xdr.Decode(reply.Results, &answer); err != nil {
		return err
	}
	if answer.reason != "" {
		return errors.New(answer.reason)
	}
	if reply.PayloadBytes != len(call.Into) {
		return errors.New("the other server sent too few bytes")
	}
	return nil
}
