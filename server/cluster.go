package server

import (
	"errors"
	"fmt"
	"syscall"
	"time"

	"github.com/crfs/crfs/internal/rpc/crfsproto"
	"github.com/crfs/crfs/internal/rpc/xdr"
	"github.com/crfs/crfs/internal/store/cluster"
	"github.com/crfs/crfs/internal/vfs"
	"github.com/crfs/crfs/persist"
)

// Cluster makes a server the name server of a cluster. The zero value is a lone server.
type Cluster struct {
	// Key is the secret that data servers must hold to join.
	Key []byte
	// NoData keeps all but small files off this server.
	NoData bool
	// RebuildAfter is how long a data server may be away before its copies are
	// made again elsewhere. The default is 10 minutes.
	RebuildAfter time.Duration
}

func (c Cluster) check() error {
	switch {
	case c.RebuildAfter < 0:
		return errors.New("the time before a rebuild cannot be negative")
	case len(c.Key) == 0 && c.NoData:
		return errors.New("a server that keeps no data needs data servers; give it a cluster key")
	case len(c.Key) > 0 && len(c.Key) < MinKeyBytes:
		return fmt.Errorf("a cluster key of %d bytes is too easy to guess; use at least %d random bytes", len(c.Key), MinKeyBytes)
	}
	return nil
}

// Accept reports why a store cannot be served with c. It suits [persist.OpenIf].
func (c Config) Accept(info persist.Info) error {
	switch {
	case info.Member.Cluster != "":
		return fmt.Errorf("this is the store of data server %d of a cluster; serve it with --join", info.Member.Server)
	case info.Objects > 0 && len(c.Cluster.Key) == 0:
		return errors.New("this store's files have data on data servers; serve it with --cluster-key-file")
	}
	return nil
}

// DataServers returns the keeper of the server's data servers, or nil if it has no cluster key.
func (s *Server) DataServers() *cluster.Cluster { return s.cluster }

var errLone = vfs.Errorf(syscall.EPROTO, "this server has no data servers")

func (call *crfsCall) place(near *crfsproto.Server) (xdr.Message, error) {
	switch {
	case !call.conn.has(crfsproto.Objects):
		return nil, errLone
	case call.session.export.Rules().ReadOnly:
		return nil, syscall.EROFS
	}
	placing, err := call.server.cluster.Place(uint64(call.session.id), vfs.ServerID(*near))
	return &placing, err
}

func (call *crfsCall) address(server *crfsproto.Server) (xdr.Message, error) {
	if !call.conn.has(crfsproto.Objects) {
		return nil, errLone
	}
	address, err := call.server.cluster.Address(crfsproto.Client, vfs.ServerID(*server))
	return &address, err
}

func (call *crfsCall) publishObject(args *crfsproto.PublishObject) (xdr.Message, error) {
	if !call.conn.has(crfsproto.Objects) {
		return nil, errLone
	}
	var attr vfs.Attr
	err := call.server.cluster.Redeem(uint64(call.session.id), args.Runs, args.Receipts, func(object persist.Object) error {
		file, err := call.fileWrittenAt(args.ID, args.Time)
		if err == nil {
			attr, err = file.Publish(args.Runs, object)
		}
		return err
	})
	if err == nil {
		call.countWrite(args.Runs)
	}
	return attrResults(attr, err)
}

func (call *crfsCall) mapRange(args *crfsproto.MapRange) (xdr.Message, error) {
	if !call.conn.has(crfsproto.Objects) {
		return nil, errLone
	}
	file, err := call.file(args.ID)
	if err != nil {
		return nil, err
	}
	mapped, err := call.server.cluster.Map(file, args.Offset, args.Length, args.Near)
	if err == nil {
		call.countMapped(mapped)
	}
	return &mapped, err
}

func (call *crfsCall) protection(id *crfsproto.OpenFile) (xdr.Message, error) {
	file, err := call.file(crfsproto.OpenID(*id))
	if err != nil {
		return nil, err
	}
	return new(crfsproto.Protection(file.Protection())), nil
}

// survives says what acknowledged data outlives, wherever it lands.
func (s *Server) survives() string { return s.cluster.Weakest(s.store.Medium().Info().Survives) }
