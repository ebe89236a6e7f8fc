package failover

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/crfs/crfs/internal/store/mirror"
)

const pollsPerTimeout = 25

func (n *Node) pollInterval() time.Duration { return n.config.Timeout / pollsPerTimeout }

// standbyReason is a reason to stay a standby. Any other error ends the node.
type standbyReason struct{ error }

func standbyf(format string, args ...any) error { return standbyReason{fmt.Errorf(format, args...)} }

// standBy follows the primary until this server may be the primary itself. It
// returns no term if ctx ends first.
func (n *Node) standBy(ctx context.Context) (*term, error) {
	n.copy.Follow()
	defer n.copy.Unfollow()
	for order := (*promotion)(nil); ; {
		t, err := n.claim(ctx, order)
		if t != nil {
			t.order = order
			return t, nil
		}
		if order != nil {
			order.answer <- err
		}
		if _, passing := errors.AsType[standbyReason](err); !passing {
			return nil, err
		}
		if order == nil && ctx.Err() == nil {
			n.explainStandby(err.Error())
		}
		select {
		case <-ctx.Done():
			return nil, nil
		case err := <-n.copy.Failed():
			return nil, fmt.Errorf("the mirror's medium has failed: %w", err)
		case next := <-n.orders:
			order = &next
		case <-time.After(n.pollInterval()):
			order = nil
		}
	}
}

func (n *Node) explainStandby(why string) {
	if old := n.standby.Swap(&why); old == nil || *old != why {
		n.log.Info("standing by", "because", why)
	}
}

// claim makes this server the primary, or says why not.
func (n *Node) claim(ctx context.Context, order *promotion) (*term, error) {
	if n.copy.Label().Role == mirror.Unpaired {
		if err := n.createPair(ctx); err != nil {
			return nil, err
		}
	}
	label := n.copy.Label()
	switch {
	case label.Pair.IsZero():
		return nil, standbyf("this copy was given up, and waits for a primary to refill it")
	case n.etcd != nil:
		return n.claimInEtcd(ctx, label, order != nil && order.force)
	case label.Role == mirror.Leading:
		return &term{}, nil
	case order == nil:
		return nil, standbyReason{errors.New(describeFollower(label))}
	case n.copy.HearsPrimary() && !order.force:
		return nil, standbyf("the primary is still connected: stop it first")
	}
	n.copy.Unfollow() // so that the label holds still
	next, err := promoted(n.copy.Label(), order.force)
	if err != nil {
		n.copy.Follow()
		return nil, standbyReason{err}
	}
	if err := n.copy.Relabel(func(l *mirror.Label) { *l = next }); err != nil {
		return nil, err
	}
	return &term{promoted: true}, nil
}

func describeFollower(label mirror.Label) string {
	switch {
	case label.Role == mirror.Current:
		return "this is the mirror; if the primary is lost, run `crfsd promote` here"
	case label.Role == mirror.Diverged || label.Degraded():
		return "this copy ran degraded while the other was promoted; keep one, with `crfsd promote --force` or `crfsd demote` here"
	default:
		return "this copy is stale until it has caught up with a primary"
	}
}

// createPair makes a new store if both copies are blank and this is the smaller. A
// blank copy never does so unasked: it may be the replacement of a lost one.
func (n *Node) createPair(ctx context.Context) error {
	peer, err := n.copy.Probe(ctx)
	if err != nil {
		return standbyf("this copy is blank, and waits to hear from the other server: %w", err)
	}
	node, sizeBytes := n.copy.Label().Node, n.medium.Info().SizeBytes
	if peer.Role != mirror.Unpaired || peer.SizeBytes < sizeBytes || (peer.SizeBytes == sizeBytes && bytes.Compare(peer.Node[:], node[:]) < 0) {
		return standbyf("this copy is blank, and waits for a primary to fill it")
	}
	n.copy.Unfollow()
	defer n.copy.Follow()
	if n.copy.Label().Role != mirror.Unpaired {
		return nil
	}
	if err := n.store.Format(n.medium); err != nil {
		return err
	}
	n.log.Info("both copies were blank, so this server made the store")
	return n.labelNewPair()
}

func (n *Node) claimInEtcd(ctx context.Context, label mirror.Label, force bool) (*term, error) {
	seen, err := n.etcd.read(ctx, label.Pair)
	if err != nil {
		return nil, standbyReason{err}
	}
	if seen.leased {
		if seen.Primary == label.Node.String() {
			return nil, standbyf("this server's earlier lease has yet to end")
		}
		return nil, standbyf("the other server holds the lease")
	}
	other, err := n.checkEligible(ctx, label, seen.record)
	if err != nil && !force {
		return nil, standbyReason{err}
	}
	t := &term{promoted: label.Role != mirror.Leading || (label.Arbitrated && seen.Primary != label.Node.String())}
	next := record{Epoch: max(seen.Epoch, label.Epoch), Primary: label.Node.String(), Mirror: nameOf(other)}
	if t.promoted || err != nil {
		next.Epoch++
	}
	if t.lease, err = n.etcd.claim(ctx, label.Pair, seen, next); err != nil {
		return nil, standbyReason{err}
	}
	n.copy.Unfollow()
	err = n.copy.Relabel(func(l *mirror.Label) {
		l.Role, l.Epoch, l.Mirror, l.Arbitrated = mirror.Leading, next.Epoch, other, true
	})
	if err != nil {
		t.lease.release()
		return nil, err
	}
	return t, nil
}

// checkEligible fails unless this copy surely holds all that was acknowledged. It
// returns the other copy if that does too.
func (n *Node) checkEligible(ctx context.Context, label mirror.Label, seen record) (other mirror.ID, err error) {
	me, recorded := label.Node.String(), label.Arbitrated && seen.Epoch >= label.Epoch
	switch {
	case label.Role == mirror.Stale || label.Role == mirror.Diverged:
		return other, fmt.Errorf("%s; only `crfsd promote --force` promotes it", describeFollower(label))
	case recorded && label.Degraded() && (seen.Primary == me || seen.Mirror == me):
		return other, nil // a record that calls the other copy current has come from a backup
	case recorded && seen.Primary == me:
		return parseName(seen.Mirror)
	case recorded && seen.Mirror == me:
		return parseName(seen.Primary)
	case recorded || seen.Epoch > label.Epoch:
		return other, errors.New("etcd has this copy as stale, so it waits for the other server; `crfsd promote --force` would lose what only that one holds")
	// etcd knows nothing of use: the pair is new to it, or it has lost its data.
	case label.Degraded():
		return other, nil
	case label.Role == mirror.Leading:
		if peer, err := n.copy.Probe(ctx); err == nil && peer.Node == label.Mirror && peer.Role == mirror.Current {
			return label.Mirror, nil
		}
	}
	return other, errors.New("etcd has no record of this pair, so it takes both servers to start, or `crfsd promote --force`")
}
