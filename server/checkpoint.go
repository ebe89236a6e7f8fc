package server

import (
	"cmp"
	"errors"
	"path"
	"syscall"

	"github.com/crfs/crfs/internal/rpc/crfsproto"
	"github.com/crfs/crfs/internal/rpc/xdr"
	"github.com/crfs/crfs/internal/store/checkpoint"
	"github.com/crfs/crfs/internal/store/drain"
	"github.com/crfs/crfs/internal/vfs"
)

// Drain says where committed checkpoints are copied. The zero value copies none.
type Drain struct {
	// Location is a directory that exists, or s3://bucket/prefix. S3 takes its
	// endpoint and credentials from the AWS_ environment variables.
	Location string
	// BytesPerSecond limits what is sent. Zero is no limit.
	BytesPerSecond int64
	// Parallel is how many files travel at once. The default is 4.
	Parallel int
}

// open returns nil if there is no drain. It does not touch the location.
func (d Drain) open() (*drain.Drain, error) {
	if d.BytesPerSecond < 0 || d.Parallel < 0 {
		return nil, errors.New("the drain's rate and parallelism cannot be negative")
	}
	if d.Location == "" {
		return nil, nil
	}
	return drain.Open(d.Location)
}

func (s *Server) startCheckpoints(exports []checkpoint.Export) error {
	target, err := s.config.Drain.open()
	if err != nil {
		return err
	}
	config := checkpoint.Config{Drain: target, BytesPerSecond: s.config.Drain.BytesPerSecond, Parallel: s.config.Drain.Parallel, Log: s.log, Present: s.present}
	if s.cluster != nil {
		config.Movers, config.Census, config.Patience = s.cluster.Movers(), s.cluster, s.config.Lease/2
	}
	s.checkpoints, err = checkpoint.Start(s.store, exports, config)
	return err
}

func (call *crfsCall) checkpointQuery(args *crfsproto.CheckpointRequest) (xdr.Message, error) {
	if args.Op.Mutates() {
		return nil, syscall.EINVAL // it would bypass the read-only and exactly-once checks
	}
	return call.checkpoint(args)
}

func (call *crfsCall) checkpoint(args *crfsproto.CheckpointRequest) (xdr.Message, error) {
	reply, err := call.server.checkpoints.Serve(call.session.export.FS, call.request(0), call.who, vfs.CheckpointRequest(*args))
	// A prune is asked for until it is done, so the service logs that itself.
	if err == nil && args.Op.Mutates() && args.Op != vfs.OpPrune && !reply.Adopting {
		call.audit(args)
	}
	return (*crfsproto.CheckpointReply)(&reply), err
}

var auditedActs = map[vfs.CheckpointOp]string{
	vfs.OpSetPolicy:      "set a policy",
	vfs.OpCommit:         "committed a checkpoint",
	vfs.OpUncommit:       "uncommitted a checkpoint",
	vfs.OpSnapshot:       "took a snapshot",
	vfs.OpRestore:        "restored a checkpoint",
	vfs.OpRestoreRemoved: "restored a removed checkpoint",
	vfs.OpSetAside:       "asked to set a directory aside",
}

// audit logs a change that has been made.
func (call *crfsCall) audit(args *crfsproto.CheckpointRequest) {
	e := call.session.export
	attrs := call.who.Audit(e.Name, path.Join(e.FS.Where(args.Dir), args.File, args.Beneath))
	if args.Into != "" {
		attrs = append(attrs, "to", path.Join(e.FS.Where(args.Into), args.Name))
	}
	call.server.log.Info(cmp.Or(auditedActs[args.Op], "changed a checkpoint"), attrs...)
}
