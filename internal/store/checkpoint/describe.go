package checkpoint

import (
	"errors"
	"time"

	"github.com/crfs/crfs/internal/vfs"
	"github.com/crfs/crfs/persist"
)

// A listing's page ends at whichever of these comes first.
const (
	pageCheckpoints = 32
	pageTime        = 100 * time.Millisecond
)

var errStopWalk = errors.New("stop the walk")

func (s *Service) examine(fs persist.Export, who vfs.Cred, dir vfs.Handle, request vfs.CheckpointRequest) (vfs.Checkpoint, error) {
	at, err := locate(fs, dir)
	if err != nil {
		return vfs.Checkpoint{}, err
	}
	attr, err := fs.GetAttr(who, dir)
	if err != nil {
		return vfs.Checkpoint{}, err
	}
	described := vfs.Checkpoint{Name: at.name, Time: attr.Mtime}
	cp, sealed := find(fs, dir)
	if sealed {
		s.describe(&described, cp, at)
		if probe := request.Probe && request.Op == vfs.OpExamine; request.Extended && (request.Sizes || probe) {
			s.describeCopies(&described, cp, probe, time.Duration(request.Cookie))
		}
	} else if fs.WithdrawnByRepair(dir) {
		s.describeRepaired(&described, fs, dir)
	} else {
		described.Problem = refusalOf(fs, dir)
	}
	if !attr.Permits(who, vfs.Read|vfs.Execute) {
		described.Problem, described.DrainedBytes = "", 0 // a problem may name a file
		return described, nil
	}
	var total contents
	if request.Sizes && sealed {
		total, _ = s.contentsOf(cp) // or it has just been withdrawn
	} else if request.Sizes {
		total, _ = measure(fs, who, dir) // as much as can be seen of a tree that may be changing
	}
	described.Files, described.Bytes = total.files, total.bytes
	if described.State == vfs.Drained || described.State == vfs.Evicted {
		described.DrainedBytes = total.bytes
	}
	return described, nil
}

func (s *Service) describe(described *vfs.Checkpoint, cp checkpoint, at location) {
	described.Order, described.Time = cp.rank(), vfs.Time(cp.committed().UnixNano())
	if s.isDrained(cp) {
		described.Copy = s.drain.FilesOf(cp.Copy)
	}
	switch {
	case cp.Damage != "":
		described.State, described.Problem = vfs.Damaged, string(cp.Damage)
	case vfs.IsSetAside(at.name):
		described.State, described.Problem = vfs.Damaged, "it was set aside"
	case s.drain == nil && cp.Evicted:
		described.State, described.Problem = vfs.Evicted, errNoDrain.Error()
	case s.drain == nil:
		described.State = vfs.Committed
	case !s.isDrained(cp) || string(cp.Placed) != at.path:
		described.State = vfs.Draining
		described.DrainedBytes, described.Problem = s.drainProgress(cp)
	case cp.Evicted:
		described.State = vfs.Evicted
	default:
		described.State = vfs.Drained
	}
}

// describeRepaired keeps a job whose checkpoints were all withdrawn from being
// told that it never had one.
func (s *Service) describeRepaired(described *vfs.Checkpoint, fs persist.Export, dir vfs.Handle) {
	described.State, described.Problem = vfs.Damaged, "'crfsd check --repair' withdrew it"
	if known, err := readNote[record](fs, dir, recordNote); err == nil && s.isDrained(checkpoint{record: known}) {
		described.Copy = s.drain.FilesOf(known.Copy)
		described.Problem += "; its last drained copy is " + described.Copy
	}
}

// list describes a page of the directories in a parent.
func (s *Service) list(fs persist.Export, who vfs.Cred, request vfs.CheckpointRequest) (page []vfs.Checkpoint, cookie uint64, err error) {
	started := time.Now()
	err = children(fs, who, request.Dir, request.Cookie, func(listed vfs.DirEntry, entry vfs.Entry) error {
		if isDir(entry.Attr) && !isTemporary(listed.Name) {
			described, err := s.examine(fs, who, entry.Handle, request)
			if err == nil {
				described.Name = listed.Name
				page = append(page, described)
			} else if !isGone(err) {
				return err
			}
		}
		if len(page) == pageCheckpoints || time.Since(started) > pageTime {
			cookie = listed.Cookie
			return errStopWalk
		}
		return nil
	})
	if errors.Is(err, errStopWalk) {
		err = nil
	}
	return page, cookie, err
}
