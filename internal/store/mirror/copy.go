package mirror

import (
	"context"
	"crypto/subtle"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/crfs/crfs/internal/rpc/xdr"
	"github.com/crfs/crfs/internal/store/medium"
)

// Options configures a Copy. Every field but Arbitrated and Key must be set.
type Options struct {
	Dial Dialer
	// Timeout is how long the other server may stay silent.
	Timeout time.Duration
	// Arbitrated says that this server takes its role from etcd.
	Arbitrated bool
	// Key is the cluster key, which the two servers prove to each other.
	Key    []byte
	Logger *slog.Logger
}

// Copy is one server's half of a pair. It starts out refusing to be written.
// It is safe for concurrent use, and never closes its medium.
type Copy struct {
	medium  medium.Medium
	options Options
	counts  counts
	failed  chan error

	warnKeyless sync.Once

	labelMu sync.Mutex // held while the label is written
	label   atomic.Pointer[Label]
	token   atomic.Pointer[ID] // of the hello that this server is making
	primary atomic.Pointer[Primary]

	handover sync.Mutex // held while the source changes
	passive  bool
	source   atomic.Pointer[inbound]
}

// NewCopy reads the label of m.
func NewCopy(m medium.Medium, options Options) (*Copy, error) {
	label, err := ReadLabel(m)
	if err != nil {
		return nil, err
	}
	if info := m.Info(); label.SizeBytes > info.SizeBytes {
		return nil, fmt.Errorf("%s has shrunk from %d bytes to %d: delete it, and let the other server refill a new one", info.Path, label.SizeBytes, info.SizeBytes)
	}
	if label.Role == Unpaired {
		label = Label{Node: NewID()}
	}
	label.Keyed = label.Keyed && len(options.Key) > 0
	c := &Copy{medium: m, options: options, failed: make(chan error, 1)}
	c.label.Store(&label)
	return c, nil
}

// Label returns the copy's label.
func (c *Copy) Label() Label { return *c.label.Load() }

// Relabel durably changes the label. It never clears Keyed, which a copy that
// has no label yet holds only in memory.
func (c *Copy) Relabel(change func(*Label)) error {
	c.labelMu.Lock()
	defer c.labelMu.Unlock()
	label := c.Label()
	change(&label)
	if label.Keyed = label.Keyed || c.Label().Keyed; label == c.Label() {
		return nil
	}
	if label.Role != Unpaired || c.Label().Role != Unpaired {
		if err := WriteLabel(c.medium, label); err != nil {
			return err
		}
	}
	c.label.Store(&label)
	return nil
}

// Follow lets the primary write this copy.
func (c *Copy) Follow() {
	c.handover.Lock()
	defer c.handover.Unlock()
	c.passive = true
}

// Unfollow undoes Follow. It returns once the primary's connection is destroyed,
// and nothing that it sent can still land: one-sided writes pass no other check.
func (c *Copy) Unfollow() {
	c.handover.Lock()
	defer c.handover.Unlock()
	c.passive = false
	c.replaceSource(nil)
}

func (c *Copy) replaceSource(next *inbound) {
	if old := c.source.Swap(next); old != nil {
		old.peer.Disconnect()
		old.shutDown()
	}
}

// HearsPrimary reports whether a primary is connected and has spoken lately.
func (c *Copy) HearsPrimary() bool {
	source := c.source.Load()
	return source != nil && time.Since(*source.heard.Load()) < c.options.Timeout
}

// Failed yields the error with which the medium refused a primary's write.
func (c *Copy) Failed() <-chan error { return c.failed }

func (c *Copy) noteFailure(err error) error {
	if err != nil {
		select {
		case c.failed <- err:
		default:
		}
	}
	return err
}

// Probe asks the other server about its copy.
func (c *Copy) Probe(ctx context.Context) (peer Peer, err error) {
	ctx, cancel := context.WithTimeout(ctx, c.options.Timeout)
	defer cancel()
	if err := c.ask(ctx, procProbe, xdr.Void{}, &peer); err != nil {
		return Peer{}, err
	}
	if peer.Node == c.Label().Node {
		return Peer{}, errSelf
	}
	return peer, nil
}

var errSelf = errors.New("--mirror leads to this very copy, or to a duplicate of its file: name the other server, and give that one a blank store")

func sameSecret(a, b ID) bool { return subtle.ConstantTimeCompare(a[:], b[:]) == 1 }

func (c *Copy) confirmToken(token ID) error {
	if mine := c.token.Load(); mine == nil || !sameSecret(*mine, token) || !c.token.CompareAndSwap(mine, nil) {
		return errors.New("that is another server")
	}
	return nil
}

// admit makes in the source of this copy, if it comes from its own primary.
func (c *Copy) admit(in *inbound, h hello) (helloReply, error) {
	switch label := c.Label(); {
	case h.node == label.Node:
		return helloReply{}, errSelf
	case !label.Pair.IsZero() && !sameSecret(label.Pair, h.pair):
		return helloReply{}, errAnotherStore
	case label.Epoch > h.epoch:
		return helloReply{superseded: true}, nil
	}
	ctx, cancel := context.WithTimeout(context.Background(), c.options.Timeout)
	defer cancel()
	if err := c.ask(ctx, procVouch, &h.token, xdr.Void{}); err != nil {
		return helloReply{}, fmt.Errorf("the mirror's own --mirror must lead back to this server: %w", err)
	}

	c.handover.Lock()
	defer c.handover.Unlock()
	if err := c.checkFit(h); err != nil {
		return helloReply{}, err
	}
	if c.source.Load() == in {
		return helloReply{}, errors.New("the connection has said hello already")
	}
	c.replaceSource(in)
	label, info := c.Label(), c.medium.Info()
	w := helloReply{node: label.Node, related: !label.Pair.IsZero(), whole: label.Role == Current || label.Role == Leading}
	w.exposable = in.peer.Exposer != nil && info.Registrable
	w.persists = w.exposable && info.Persistent && in.peer.Exposer.NativeFlush()
	in.begin(h, w)
	return w, nil
}

var errAnotherStore = errors.New("the other server holds another store: check --mirror, or give that store up with `crfsd demote`")

// checkFit says why this copy cannot mirror the sender of h, in words for that
// server's log.
func (c *Copy) checkFit(h hello) error {
	switch label, info := c.Label(), c.medium.Info(); {
	case !label.Pair.IsZero() && label.Pair != h.pair:
		return errAnotherStore
	case label.Role == Diverged || label.Degraded():
		return errors.New("the other server has acknowledged writes on its own: save what you need from it, then run `crfsd demote` there")
	case !c.passive || label.Epoch > h.epoch || (label.Role == Leading && label.Epoch == h.epoch):
		return errors.New("the other server is a primary too")
	case h.arbitrated != c.options.Arbitrated:
		return errors.New("only one of the two servers has --etcd: give it to both, or to neither")
	case h.sizeBytes > info.SizeBytes:
		return fmt.Errorf("the mirror holds %d bytes and the store needs %d: give it a larger medium", info.SizeBytes, h.sizeBytes)
	case h.align != info.Align:
		return fmt.Errorf("the mirror is written in units of %d bytes and the store in units of %d: put both on disks, or both in memory", info.Align, h.align)
	}
	return nil
}
