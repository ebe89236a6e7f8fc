package rpcrdma

import (
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/crfs/crfs/internal/rpc/fabric"
	"github.com/crfs/crfs/internal/rpc/xdr"
)

// Every message starts with a header of big-endian words.
//
//	xid | version | credits | kind | body
//
//	MSG      read list | write list | reply chunk | RPC message
//	NOMSG    read list | write list | reply chunk
//	DONE     three zeros
//	ERROR    ERR_VERS low high, or ERR_CHUNK
//	CONTROL  request | 0 | count | count × segment     (between crfs ends)
//
//	read list    (1 | position | segment)... 0
//	write list   (1 | count | count × segment)... 0
//	reply chunk  0, or 1 | count | count × segment
//	segment      key | length | 64-bit address
const (
	protocolVersion = 1

	fixedBytes     = 16
	minHeaderBytes = 28
	// A chunk of one segment adds this much to a header, at most.
	oneChunkBytes = 24
	// maxSegments bounds each list. The Linux client needs 16.
	maxSegments = 64
)

type kind uint32

const (
	kindMessage   kind = 0
	kindNoMessage kind = 1
	kindDone      kind = 3
	kindError     kind = 4
	kindControl   kind = 0x63726673
)

// The codes of an ERROR.
const (
	codeVersion = 1
	codeChunk   = 2
)

// The requests of a CONTROL.
const (
	requestCredits = iota // just answer, with a grant
	requestFast           // lend fast buffers
	requestRest           // take back every fast buffer, and all credits but one
)

var (
	errVersion = errors.New("unknown RPC-over-RDMA version")
	errChunk   = errors.New("unusable RPC-over-RDMA chunks")
)

// chunk is memory at the peer, in order.
type chunk []fabric.Remote

func (c chunk) sizeBytes() (total int) {
	for _, segment := range c {
		total += int(segment.Length)
	}
	return total
}

// fill sets each segment's length to what it takes of sizeBytes.
func (c chunk) fill(sizeBytes int) {
	for i := range c {
		c[i].Length = uint32(min(int(c[i].Length), sizeBytes))
		sizeBytes -= int(c[i].Length)
	}
}

// header has room for what NFSv3 can use: one payload in each direction.
type header struct {
	xid, version, credits uint32
	kind                  kind

	whole    chunk // the read chunk at position zero
	read     chunk
	position uint32 // of read
	// An offered chunk may have no segments.
	hasWrite, hasReply bool
	write, reply       chunk

	code uint32 // of an ERROR, or the request of a CONTROL
	fast chunk  // lent by a CONTROL
}

// reset empties h and keeps its memory.
func (h *header) reset(xid uint32, k kind) {
	*h = header{
		xid: xid, version: protocolVersion, kind: k,
		whole: h.whole[:0], read: h.read[:0], write: h.write[:0], reply: h.reply[:0], fast: h.fast[:0],
	}
}

func appendSegment(buf []byte, s fabric.Remote) []byte {
	return xdr.AppendWords(buf, s.Key, s.Length, uint32(s.Addr>>32), uint32(s.Addr))
}

func appendChunk(buf []byte, c chunk) []byte {
	buf = xdr.AppendWords(buf, uint32(len(c)))
	for _, segment := range c {
		buf = appendSegment(buf, segment)
	}
	return buf
}

func (h *header) append(buf []byte) []byte {
	buf = xdr.AppendWords(buf, h.xid, h.version, h.credits, uint32(h.kind))
	switch {
	case h.kind == kindError && h.code == codeVersion:
		return xdr.AppendWords(buf, h.code, protocolVersion, protocolVersion)
	case h.kind == kindError:
		return xdr.AppendWords(buf, h.code)
	case h.kind == kindControl:
		return appendChunk(xdr.AppendWords(buf, h.code, 0), h.fast)
	}
	for _, segment := range h.whole {
		buf = appendSegment(xdr.AppendWords(buf, 1, 0), segment)
	}
	for _, segment := range h.read {
		buf = appendSegment(xdr.AppendWords(buf, 1, h.position), segment)
	}
	buf = xdr.AppendWords(buf, 0)
	if h.hasWrite {
		buf = appendChunk(xdr.AppendWords(buf, 1), h.write)
	}
	buf = xdr.AppendWords(buf, 0)
	if h.hasReply {
		return appendChunk(xdr.AppendWords(buf, 1), h.reply)
	}
	return xdr.AppendWords(buf, 0)
}

// setCredits changes the credits of an encoded header.
func setCredits(encoded []byte, credits int) {
	binary.BigEndian.PutUint32(encoded[8:], uint32(credits))
}

// peek returns the fixed fields of a message of at least fixedBytes.
func peek(message []byte) (xid uint32, credits int, k kind) {
	order := binary.BigEndian
	return order.Uint32(message), int(order.Uint32(message[8:])), kind(order.Uint32(message[12:]))
}

func present(c *xdr.Codec) (v bool) { return c.Bool(&v) }

func readSegment(c *xdr.Codec, onto chunk) chunk {
	segment := fabric.Remote{Key: c.Next(), Length: c.Next(), Addr: uint64(c.Next())<<32 | uint64(c.Next())}
	if len(onto) == maxSegments {
		c.Fail("too many segments")
		return onto
	}
	return append(onto, segment)
}

func readChunk(c *xdr.Codec, onto chunk) chunk {
	for count := c.Next(); count > 0 && c.Err() == nil; count-- {
		onto = readSegment(c, onto)
	}
	return onto
}

// parse fills h and returns what follows it. It fails with errVersion or errChunk.
func (h *header) parse(message []byte) (rest []byte, err error) {
	c := xdr.Decoder(message)
	h.reset(c.Next(), 0)
	h.version, h.credits, h.kind = c.Next(), c.Next(), kind(c.Next())
	if h.version != protocolVersion {
		return nil, errVersion
	}
	switch h.kind {
	case kindMessage, kindNoMessage, kindDone:
		h.parseLists(c)
	case kindError:
		h.code = c.Next()
	case kindControl:
		h.code = c.Next()
		c.Next()
		h.fast = readChunk(c, h.fast)
	default:
		c.Fail("an unknown kind of message")
	}
	if c.Err() != nil {
		return nil, fmt.Errorf("%w: %w", errChunk, c.Err())
	}
	return c.Bytes(), nil
}

func (h *header) parseLists(c *xdr.Codec) {
	for present(c) {
		switch position := c.Next(); {
		case position == 0:
			h.whole = readSegment(c, h.whole)
		case position%4 != 0:
			c.Fail("a position is not aligned")
		case len(h.read) > 0 && position != h.position:
			c.Fail("a second read chunk")
		default:
			h.position, h.read = position, readSegment(c, h.read)
		}
	}
	if h.hasWrite = present(c); h.hasWrite {
		if h.write = readChunk(c, h.write); present(c) {
			c.Fail("a second write chunk")
		}
	}
	if h.hasReply = present(c); h.hasReply {
		h.reply = readChunk(c, h.reply)
	}
}
