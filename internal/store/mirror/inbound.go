package mirror

import (
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/zeebo/xxh3"

	"github.com/crfs/crfs/internal/rpc/oncrpc"
	"github.com/crfs/crfs/internal/rpc/xdr"
	"github.com/crfs/crfs/internal/store/medium"
	"github.com/crfs/crfs/internal/sys/offheap"
)

// inbound serves one connection, which may turn out to be the primary's.
type inbound struct {
	copy  *Copy
	peer  oncrpc.Peer
	heard atomic.Pointer[time.Time]

	// access is held for reading by whatever touches the medium.
	access     sync.RWMutex
	admitted   bool
	marked     bool
	hello      hello
	helloReply helloReply

	windowsMu sync.Mutex
	windows   map[word]oncrpc.Window
}

// Handler returns what serves [Program] on one connection.
func (c *Copy) Handler(peer oncrpc.Peer) oncrpc.Handler {
	in := &inbound{copy: c, peer: peer}
	in.heard.Store(new(time.Now()))
	return in
}

func (in *inbound) begin(h hello, w helloReply) {
	in.access.Lock()
	defer in.access.Unlock()
	in.admitted, in.hello, in.helloReply, in.windows = true, h, w, map[word]oncrpc.Window{}
}

// shutDown waits for the calls that touch the medium, and refuses later ones.
func (in *inbound) shutDown() {
	in.access.Lock()
	defer in.access.Unlock()
	for _, window := range in.windows {
		window.Revoke()
	}
	in.admitted, in.marked, in.windows = false, false, nil
}

func (in *inbound) Close() {
	in.shutDown()
	in.copy.source.CompareAndSwap(in, nil)
}

func (in *inbound) PayloadAt(proc oncrpc.Procedure, prefix []byte) (int, bool) {
	return writeArgsBytes, proc.Number == procWrite && len(prefix) >= writeArgsBytes
}

func (in *inbound) Serve(req *oncrpc.Request) {
	// A reply that cannot be sent has ended the connection, which says enough.
	if req.Version != version {
		_ = req.Refuse(oncrpc.Refusal{Code: oncrpc.VersionMismatch, Low: version, High: version})
		return
	}
	body, payload, err := in.dispatch(req)
	switch {
	case req.Number > procProve:
		_ = req.Refuse(oncrpc.Refusal{Code: oncrpc.ProcedureUnavailable})
	case errors.Is(err, xdr.ErrMalformed):
		_ = req.Refuse(oncrpc.Refusal{Code: oncrpc.GarbageArgs})
	case err != nil:
		reason := err.Error()
		_ = req.Reply(xdr.Append(nil, &result{reason: reason[:min(len(reason), maxReasonBytes)]}), nil)
	default:
		_ = req.Reply(xdr.Append(nil, &result{body: body}), payload)
	}
}

var errNotPrimary = errors.New("this connection is not the primary's")

func (in *inbound) dispatch(req *oncrpc.Request) (body xdr.Message, payload []byte, err error) {
	c := in.copy
	switch req.Number {
	case procPing:
		in.heard.Store(new(time.Now()))
		return xdr.Void{}, nil, nil
	case procProbe:
		label := c.Label()
		return &Peer{Node: label.Node, Role: label.Role, SizeBytes: c.medium.Info().SizeBytes}, nil, nil
	case procFormat:
		return new(word(medium.NewestFormat)), nil, nil
	case procProve:
		var p proof
		return &p, nil, decodeAnd(req, func(challenge proof) (err error) { p, err = c.answer(challenge); return err })
	case procVouch:
		return xdr.Void{}, nil, decodeAnd(req, c.confirmToken)
	case procHello:
		var w helloReply
		return &w, nil, decodeAnd(req, func(h hello) (err error) { w, err = c.admit(in, h); return err })
	case procMark:
		return xdr.Void{}, nil, decodeAnd(req, in.mark)
	}
	in.access.RLock()
	defer in.access.RUnlock()
	if !in.marked {
		return nil, nil, errNotPrimary
	}
	return in.accessMedium(req)
}

func (in *inbound) accessMedium(req *oncrpc.Request) (body xdr.Message, payload []byte, err error) {
	switch req.Number {
	case procExpose:
		var g grant
		return &g, nil, decodeAnd(req, func(index word) (err error) { g.Remote, err = in.expose(index); return err })
	case procWrite:
		return xdr.Void{}, nil, decodeAnd(req, func(w write) error { return in.write(req, w) })
	case procFlush:
		return xdr.Void{}, nil, decodeAnd(req, in.flush)
	case procSums:
		var sums checksums
		return &sums, nil, decodeAnd(req, func(args sumsArgs) (err error) { sums, err = in.sums(req, args); return err })
	case procRead:
		err = decodeAnd(req, func(s span) (err error) { payload, err = in.read(req, medium.Range(s)); return err })
		return new(word(len(payload))), payload, err
	}
	return nil, nil, errors.ErrUnsupported
}

func decodeAnd[T any, P interface {
	*T
	xdr.Message
}](req *oncrpc.Request, run func(T) error) error {
	var args T
	if err := xdr.Decode(req.Args, P(&args)); err != nil {
		return err
	}
	return run(args)
}

// mark records the copy's status. It comes before any write, so that a copy
// that is being overwritten is never taken for whole.
func (in *inbound) mark(status word) error {
	in.access.Lock()
	defer in.access.Unlock()
	role, h := Role(status), in.hello
	switch {
	case !in.admitted:
		return errNotPrimary
	case role != Stale && (role != Current || (!in.marked && !in.helloReply.whole)):
		return errors.New("the mirror must catch up first")
	}
	err := in.copy.Relabel(func(l *Label) {
		*l = Label{Role: role, Node: l.Node, Pair: h.pair, Epoch: h.epoch, SizeBytes: h.sizeBytes, Arbitrated: h.arbitrated}
	})
	if in.marked = err == nil; in.marked {
		in.copy.options.Logger.Info("following the primary", "current", role == Current, "epoch", h.epoch, "transport", in.peer.Transport)
	}
	return in.copy.noteFailure(err)
}

func (in *inbound) check(r medium.Range, maxBytes int64) error {
	if r.Offset < medium.LabelBytes || r.Length < 0 || r.Length > maxBytes || r.Length > in.hello.sizeBytes-r.Offset {
		return fmt.Errorf("%d bytes at offset %d are not the store's", r.Length, r.Offset)
	}
	return nil
}

func (in *inbound) expose(index word) (oncrpc.Remote, error) {
	r, m := windowAt(index, in.hello.sizeBytes), in.copy.medium
	if !in.helloReply.exposable || r.Length <= 0 {
		return oncrpc.Remote{}, errors.New("there is no such window")
	}
	in.windowsMu.Lock()
	defer in.windowsMu.Unlock()
	if window := in.windows[index]; window != nil {
		return window.Remote(), nil
	}
	rights := oncrpc.RemoteWrite
	var persist func(offset, length int) error
	if in.helloReply.persists {
		rights |= oncrpc.RemotePersist
		persist = func(offset, length int) error {
			return in.persist(flush{{Offset: r.Offset + int64(offset), Length: int64(length)}})
		}
	}
	window, err := in.peer.Exposer.Expose(m.Memory()[r.Offset:r.End():r.End()], rights, persist)
	if err != nil {
		if in.copy.counts.refusedWindows.Add(1) == 1 {
			in.copy.options.Logger.Warn("cannot register the medium, so the primary's writes are staged", "error", err)
		}
		return oncrpc.Remote{}, nil
	}
	in.windows[index] = window
	return window.Remote(), nil
}

func (in *inbound) write(req *oncrpc.Request, w write) error {
	m, length := in.copy.medium, int64(req.PayloadBytes())
	if err := in.check(medium.Range{Offset: w.offset, Length: length}, pieceBytes); err != nil {
		return err
	}
	if align := m.Info().Align; w.offset%align != 0 || length%align != 0 {
		if (w.pad && w.offset%align != 0) || (!w.pad && m.Memory() == nil) {
			return errors.New("the write is not aligned")
		}
	} else {
		w.pad = true // there is nothing to pad, and WriteAt is the faster way
	}
	data, err := req.Payload()
	if err != nil {
		return err
	}
	if w.pad {
		return in.copy.noteFailure(m.WriteAt(data, w.offset))
	}
	if err = offheap.Guard(func() { copy(m.Memory()[w.offset:], data) }); err == nil {
		err = m.WriteBack(w.offset, length)
	}
	return in.copy.noteFailure(err)
}

// flush makes durable the ranges that were placed directly, and all writes.
func (in *inbound) flush(placed flush) error {
	if len(placed) > 0 && !in.helloReply.exposable {
		return errors.New("nothing can have been placed")
	}
	for _, r := range placed {
		if err := in.check(r, windowBytes); err != nil {
			return err
		}
	}
	return in.persist(placed)
}

func (in *inbound) persist(placed flush) error {
	for _, r := range placed {
		if err := in.copy.medium.WriteBack(r.Offset, r.Length); err != nil {
			return in.copy.noteFailure(err)
		}
	}
	return in.copy.noteFailure(in.copy.medium.Fence())
}

func sumOf(b []byte, seed uint64) checksum { return xxh3.Hash128Seed(b, seed).Bytes() }

func (in *inbound) sums(req *oncrpc.Request, args sumsArgs) (checksums, error) {
	buffer, err := req.Buffer(pieceBytes)
	if err != nil {
		return nil, err
	}
	m, sums := in.copy.medium, make(checksums, len(args.ranges))
	for i, r := range args.ranges {
		if err := in.check(r, pieceBytes); err != nil {
			return nil, err
		}
		if m.ReadAt(buffer[:r.Length], r.Offset) != nil {
			continue // no checksum matches, so the bad spot is written afresh
		}
		sums[i] = sumOf(buffer[:r.Length], args.seed)
		// An earlier connection may have placed these bytes and never flushed
		// them. If they match, nobody will write them again.
		if m.Memory() != nil {
			if err := m.WriteBack(r.Offset, r.Length); err != nil {
				return nil, in.copy.noteFailure(err)
			}
		}
	}
	return sums, nil
}

func (in *inbound) read(req *oncrpc.Request, r medium.Range) ([]byte, error) {
	if err := in.check(r, pieceBytes); err != nil {
		return nil, err
	}
	buffer, err := req.Buffer(int(r.Length))
	if err != nil {
		return nil, err
	}
	return buffer[:r.Length], in.copy.medium.ReadAt(buffer[:r.Length], r.Offset)
}
