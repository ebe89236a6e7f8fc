package server

import (
	"cmp"
	"crypto/rand"
	"errors"
	"math"
	"syscall"
	"time"

	"github.com/crfs/crfs/internal/rpc/crfsproto"
	"github.com/crfs/crfs/internal/rpc/xdr"
	"github.com/crfs/crfs/internal/vfs"
	"github.com/crfs/crfs/server/internal/access"
)

var errNewlyAdmitted = vfs.Errorf(syscall.EACCES, "the server did not admit this host when it connected; try again")

// handshake is a HELLO that waits for its ATTACH.
type handshake struct {
	export *access.Export
	hello  crfsproto.Hello
	nonce  crfsproto.Nonce
}

func (g *handshake) prove(key []byte, role crfsproto.Role) crfsproto.Proof {
	if len(key) == 0 {
		return crfsproto.Proof{}
	}
	return crfsproto.Prove(key, role, g.hello, g.nonce)
}

func (call *crfsCall) hello(args *crfsproto.Hello) (xdr.Message, error) {
	if call.conn.dropTimer != nil {
		// An unauthorized peer is not told which exports exist.
		return nil, cmp.Or(call.server.exports.All()[0].CheckHost(call.conn.peer), errNewlyAdmitted)
	}
	e, err := call.server.exports.Named(args.Export)
	if err == nil {
		err = e.CheckHost(call.conn.peer)
	}
	if err != nil {
		return nil, call.recordRefusal(err)
	}
	g := &handshake{export: e, hello: *args}
	rand.Read(g.nonce[:])
	call.conn.handshake.Store(g)
	return &crfsproto.Challenge{Nonce: g.nonce, NeedsKey: len(e.Rules().Key) > 0, Root: e.FS.Root()}, nil
}

func (call *crfsCall) attach(args *crfsproto.Attach) (xdr.Message, error) {
	s, c := call.server, call.conn
	g := c.handshake.Swap(nil)
	if g == nil || c.session.Load() != nil {
		return nil, vfs.Errorf(syscall.EPROTO, "ATTACH must follow HELLO, on a connection that has no session")
	}
	key := g.export.Rules().Key
	if len(key) > 0 && !g.prove(key, crfsproto.ClientRole).Equal(args.Proof) {
		return nil, call.recordRefusal(vfs.Errorf(syscall.EACCES, "the key is not that of export %q; copy the server's key file to this host", g.export.Name))
	}
	c.identify(args.Client)
	se, err := call.sessionFor(g.export, args.Resume)
	if err == nil {
		err = se.bind(c)
	}
	if err != nil {
		return nil, call.recordRefusal(err)
	}
	// A reload since HELLO may have looked for this connection too early.
	if err := g.export.CheckHost(c.peer); err != nil {
		c.session.Store(nil)
		return nil, call.recordRefusal(err)
	}
	if args.Resume.Session == 0 {
		s.log.Info("a client mounted", append(se.logAttrs(), "version", args.Client.Version)...)
	}
	flushes, preferred := c.data.Placement()
	features := args.Offered & crfsproto.KnownFeatures
	if s.cluster == nil {
		features &^= crfsproto.Objects
	}
	c.features.Store(uint64(features))
	return &crfsproto.Attached{
		Proof:        g.prove(key, crfsproto.ServerRole),
		Ticket:       s.ticketOf(se),
		LeaseMillis:  uint32(min(s.config.Lease.Milliseconds(), math.MaxUint32)),
		MustReclaim:  se.reclaiming.Load(),
		ReadOnly:     g.export.Rules().ReadOnly,
		Survives:     s.survives(),
		Flushes:      flushes,
		PreferDirect: preferred,
		Features:     features,
	}, nil
}

func (call *crfsCall) sessionFor(e *access.Export, ticket crfsproto.Ticket) (*session, error) {
	if ticket.Session == 0 {
		return call.server.startSession(e)
	}
	return call.server.resumeSession(e, ticket)
}

// recordRefusal records why a client got no session.
func (call *crfsCall) recordRefusal(err error) error {
	if !errors.Is(err, vfs.ErrSessionLost) {
		call.server.counters.refusals.Add(1)
		call.server.refusals.Do(func() { call.server.log.Warn("refused a client", "client", call.conn.peer.String(), "why", err) })
	}
	return err
}

func (call *crfsCall) reclaim(args *crfsproto.Reclaim) (xdr.Message, error) {
	var results crfsproto.Reclaimed
	lose := func(h vfs.Handle, err error) {
		call.server.log.Warn("a client could not reclaim a file", "client", call.conn.peer.String(), "why", err)
		results.Lost = append(results.Lost, h)
	}
	for _, held := range args.Opens {
		if err := call.reopen(held); err != nil {
			lose(held.Grant.Handle, err)
		}
	}
	for _, held := range args.Locks {
		if err := call.applyLock(&held); err != nil {
			lose(held.Grant.Handle, err)
		}
	}
	// What a failing or closing store could not restore, its successor may.
	if err := call.server.store.Err(); err != nil && len(results.Lost) > 0 {
		return nil, err
	}
	if args.Last {
		call.server.doneReclaiming(call.session)
	}
	return &results, nil
}

// renew has nothing to do: any call renews the lease.
func (*crfsCall) renew(*xdr.Void) (xdr.Message, error) { return nil, nil }

func (call *crfsCall) detach(*xdr.Void) (xdr.Message, error) {
	if call.session.ended.Swap(true) {
		return nil, vfs.ErrSessionLost
	}
	call.conn.data.ReleaseAll()
	call.server.log.Info("a client unmounted", call.session.logAttrs()...)
	return nil, call.server.endSession(call.session)
}

func (call *crfsCall) status(*xdr.Void) (xdr.Message, error) {
	s := call.server
	usage, err := call.fs().StatFS(call.who)
	stats := s.Stats()
	status := &crfsproto.Status{
		Medium:        string(s.store.Medium().Info().Kind),
		Survives:      stats.Survives,
		InGrace:       stats.InGrace,
		UptimeSeconds: uint64(time.Since(s.started).Seconds()),
		Sessions:      uint64(stats.Sessions),
		Opens:         uint64(stats.Opens),
		Locks:         uint64(stats.Locks),
		TotalBytes:    usage.TotalBytes,
		FreeBytes:     usage.FreeBytes,
	}
	if s.config.Mirror != nil {
		status.Mirror = s.config.Mirror()
	}
	// An older client has left no room for it.
	if problem := s.Health(); problem != nil && call.conn.has(crfsproto.StatusProblem) {
		status.Problem = problem.Error()
	}
	return status, err
}
