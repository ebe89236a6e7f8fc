package dataserver

import (
	"errors"
	"fmt"
	"time"

	"github.com/crfs/crfs/internal/rpc/crfsproto"
	"github.com/crfs/crfs/internal/rpc/xdr"
	"github.com/crfs/crfs/internal/store/datapath"
	"github.com/crfs/crfs/internal/sys/chans"
	"github.com/crfs/crfs/internal/vfs"
)

func (call *call) sync(args *crfsproto.Sync) (xdr.Message, error) {
	s := call.server
	s.syncing.Lock()
	defer s.syncing.Unlock()
	if args.Record < s.record {
		return nil, crfsproto.ErrOlderNameServer
	}
	report := &crfsproto.Report{Boot: s.boot, Writes: uint32(s.writes.Load())}
	report.Fresh, report.Forgot = s.objects.takeFresh()
	// A failed store can still be read, and so be emptied.
	problem := s.store.Err()
	if s.record = args.Record; problem == nil {
		// The record is worth saving once it may stand for objects here.
		if len(report.Fresh) > 0 || s.unsaved {
			problem = s.saveMember()
		}
		s.unsaved, problem = len(report.Fresh) > 0, errors.Join(problem, s.objects.remove(args.Delete))
	}
	if problem != nil {
		report.Problem = problem.Error()
	}
	stats := s.store.Stats()
	report.TotalBytes, report.FreeBytes, report.WrittenBytes, report.ReadBytes = stats.CapacityBytes, stats.FreeBytes, stats.WrittenBytes, stats.ReadBytes
	if stats.MetadataFull {
		report.FreeBytes = 0
	}
	s.lastSync.Store(time.Now().UnixNano())
	if !chans.Closed(s.contacted) {
		close(s.contacted)
	}
	if s.estranged.Swap(nil) != nil {
		s.log.Info("the name server is back")
	}
	return report, nil
}

func (call *call) list(args *crfsproto.List) (xdr.Message, error) {
	ids, err := call.server.objects.list(args.From, min(args.Count, crfsproto.MaxIDs))
	return (*crfsproto.IDs)(&ids), err
}

func (call *call) pull(args *crfsproto.Pull) (xdr.Message, error) {
	s, length := call.server, args.From.Right.Length
	if length == 0 || length > vfs.MaxBatchBytes {
		return nil, datapath.ErrGarbage
	}
	data, err := call.Buffer(length)
	if err != nil {
		return nil, err
	}
	if err := s.peers.Fetch(s.life, args.From, data); err != nil {
		return nil, err
	}
	file, offset, err := s.objects.find(args.ID, true)
	if err != nil {
		return nil, err
	}
	batch := vfs.NewBatch(data, offset)
	if _, err := file.Write(batch); err != nil {
		return nil, fmt.Errorf("store object %d: %w", args.ID, err)
	}
	return s.receipt(0, args.ID, batch.Runs), nil
}
