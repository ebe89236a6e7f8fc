package rpcrdma

import (
	"fmt"
	"slices"
	"strings"

	"github.com/crfs/crfs/internal/rpc/oncrpc"
	"github.com/crfs/crfs/internal/rpc/xdr"
)

// Path is a way for calls to travel. One that cannot carry a call, because of
// its size or the server, gives way to the automatic choice.
type Path uint8

// The paths.
const (
	PathAuto   Path = iota // the cheapest for each size
	PathInline             // payloads ride in the SEND
	PathFast               // a call's payload goes through a fast buffer
	PathChunk              // payloads go in read and write chunks
	PathLong               // as PathChunk, and every call and reply is long
)

var pathNames = []string{"auto", "inline", "fast", "chunk", "long"}

func (p Path) String() string { return pathNames[p] }

// ParsePath is the inverse of String.
func ParsePath(name string) (Path, error) {
	at := slices.Index(pathNames, name)
	if at < 0 {
		return 0, fmt.Errorf("the path %q is unknown; choose one of %s", name, strings.Join(pathNames, ", "))
	}
	return Path(at), nil
}

const (
	defaultMaxResults = 512
	// headroomBytes is what MaxPayloadBytes leaves for headers and arguments.
	headroomBytes = kiB
)

// route is how one call and its reply travel.
type route struct {
	fast, readChunk, longCall bool
	writeChunk                bool
	replyChunkBytes           int
}

// choose routes a call whose RPC header takes rpcHeaderBytes. The rest of the
// route stays valid if a fast call falls back to a read chunk.
func (c *Conn) choose(call *oncrpc.Call, rpcHeaderBytes int) (r route) {
	path := c.options.Path
	chunks := path == PathChunk || path == PathLong
	headerBytes := minHeaderBytes

	replyBytes := oncrpc.ReplyHeaderBytes + max(call.MaxResults, defaultMaxResults)
	if len(call.Into) > 0 && !c.terms.has(featureReadRead) {
		r.writeChunk = chunks || headerBytes+replyBytes+padded(len(call.Into)) > c.terms.receiveBytes
	}
	if r.writeChunk {
		headerBytes += oneChunkBytes
	}
	if path == PathLong || minHeaderBytes+oneChunkBytes+replyBytes > c.terms.receiveBytes {
		r.replyChunkBytes = replyBytes
		headerBytes += oneChunkBytes
	}

	callBytes := headerBytes + rpcHeaderBytes + len(call.Args)
	if payloadBytes := len(call.Payload); payloadBytes > 0 {
		r.readChunk = chunks || path == PathFast || callBytes+padded(payloadBytes) > c.terms.sendBytes
		r.fast = r.readChunk && !chunks && c.terms.has(featureControl) && payloadBytes <= c.options.FastBytes
	}
	if r.readChunk {
		callBytes += oneChunkBytes
	}
	r.longCall = path == PathLong || callBytes > c.terms.sendBytes
	r.fast = r.fast && !r.longCall && callBytes <= fastHeadBytes
	return r
}

// usage is how many bytes of an answered call took each path.
type usage struct{ inline, fast, readChunk, writeChunk, longCall, longReply int }

func (u usage) count(meter *oncrpc.Meter) {
	add := func(path *oncrpc.PathMeter, sizeBytes int) {
		if sizeBytes > 0 {
			path.Add(sizeBytes)
		}
	}
	add(&meter.Fast, u.fast)
	add(&meter.ReadChunk, u.readChunk)
	add(&meter.WriteChunk, u.writeChunk)
	add(&meter.LongCall, u.longCall)
	add(&meter.LongReply, u.longReply)
	if u.inline > 0 || u == (usage{}) {
		meter.Inline.Add(u.inline)
	}
}

func padded(sizeBytes int) int { return sizeBytes + xdr.Pad(sizeBytes) }

// MaxPayloadBytes returns the largest payload that takes the forced path, or
// else that fits the budget of pinned memory.
func (c *Conn) MaxPayloadBytes() int {
	switch {
	case c.options.Path == PathInline && min(c.terms.sendBytes, c.terms.receiveBytes) > headroomBytes:
		return min(c.terms.sendBytes, c.terms.receiveBytes) - headroomBytes
	case c.options.Path == PathFast && c.terms.has(featureControl):
		return c.options.FastBytes
	}
	return min(oncrpc.MaxPayloadBytes, c.Pins.MaxGrantBytes(c.conn))
}
