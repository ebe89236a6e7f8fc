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

// syncPatience is how long a SYNC waits for the one before it.
const syncPatience = 2 * time.Second

var errHung = errors.New("its store does not answer")

func (call *call) sync(args *crfsproto.Sync) (xdr.Message, error) {
	s := call.server
	select {
	case s.syncing <- struct{}{}:
		defer func() { <-s.syncing }()
	case <-time.After(syncPatience):
		return nil, errHung
	}
	if !args.History.Includes(*s.heard.Load()) {
		return nil, crfsproto.ErrOlderNameServer
	}
	report := &crfsproto.Report{Boot: s.boot, Writes: uint32(s.writes.Load())}
	report.Fresh, report.Forgot = s.objects.takeFresh()
	// A failed store can still be read, and so be emptied.
	problem := s.store.Err()
	if was := s.heard.Swap(new(args.History[0])); problem == nil {
		// If calls hang on the medium then so does this write, and the name server learns of it.
		if *was != args.History[0] || s.reads.Load()+s.writes.Load() > 0 {
			problem = s.saveMember()
		}
		problem = errors.Join(problem, s.objects.remove(args.Delete))
	}
	if problem != nil {
		report.Problem = problem.Error()
	}
	report.Damaged = s.objects.listDamaged()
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
	s := call.server
	if len(args.From) == 0 || args.From[0].Right.Length == 0 || args.From[0].Right.Length > vfs.MaxBatchBytes {
		return nil, datapath.ErrGarbage
	}
	data, err := call.Buffer(args.From[0].Right.Length)
	if err != nil {
		return nil, err
	}
	if err := s.peers.FetchAny(s.life, args.From, data); err != nil {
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
