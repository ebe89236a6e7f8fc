package checkpoint

import (
	"context"
	"errors"
	"math/rand/v2"
	"sync"
	"syscall"
	"time"

	"github.com/crfs/crfs/internal/sys/chans"
	"github.com/crfs/crfs/internal/vfs"
	"github.com/crfs/crfs/persist"
)

const (
	maxVerifications  = 1024 // running, waiting or finished
	parallelVerifiers = 4
	abandonedAfter    = time.Minute // without a poll
	pageFiles         = 512
	pagePathBytes     = 48 << 10
)

// verification runs in the background while its callers poll.
type verification struct {
	ticket, sequence uint64
	uid              uint32
	progress
	expiry *time.Timer

	done  chan struct{} // closed once these are set
	files []vfs.CheckedFile
	err   error
}

func (v *verification) finished() bool { return chans.Closed(v.done) }

type verifications struct {
	turns    chan struct{}
	mu       sync.Mutex
	byTicket map[uint64]*verification
}

// resume finds a caller's verification. One from before a restart is unknown.
func (t *verifications) resume(ticket uint64, cp checkpoint, who vfs.Cred) *verification {
	t.mu.Lock()
	defer t.mu.Unlock()
	v := t.byTicket[ticket]
	if v == nil || v.sequence != cp.seal.Sequence || v.uid != who.UID {
		return nil
	}
	v.expiry.Reset(abandonedAfter)
	return v
}

// startVerification returns nil if there are too many. The ranks of a job, which
// all ask at once, share one.
func (s *Service) startVerification(cp checkpoint, who vfs.Cred) *verification {
	t := &s.verifications
	t.mu.Lock()
	defer t.mu.Unlock()
	for ticket, v := range t.byTicket {
		if v.finished() && len(t.byTicket) >= maxVerifications {
			delete(t.byTicket, ticket)
		} else if !v.finished() && v.sequence == cp.seal.Sequence && v.uid == who.UID {
			return v
		}
	}
	if len(t.byTicket) >= maxVerifications {
		return nil
	}
	v := &verification{ticket: rand.Uint64() | 1, sequence: cp.seal.Sequence, uid: who.UID, done: make(chan struct{})}
	ctx, cancel := context.WithCancel(s.life)
	t.byTicket[v.ticket] = v
	v.expiry = time.AfterFunc(abandonedAfter, func() {
		t.mu.Lock()
		defer t.mu.Unlock()
		delete(t.byTicket, v.ticket)
		cancel()
	})
	s.spawn(func() {
		t.turns <- struct{}{}
		v.files, v.err = s.verify(ctx, cp, who, &v.progress)
		<-t.turns
		close(v.done)
	})
	return v
}

func (s *Service) pollVerification(fs persist.Export, who vfs.Cred, request vfs.CheckpointRequest) (vfs.Verification, uint64, error) {
	if _, err := fs.Lookup(who, request.Dir, "."); err != nil {
		return vfs.Verification{}, 0, err
	}
	cp, sealed := find(fs, request.Dir)
	if !sealed {
		return vfs.Verification{}, 0, errNotCommitted
	}
	v := s.verifications.resume(request.Ticket, cp, who)
	if v == nil {
		if v = s.startVerification(cp, who); v == nil {
			return vfs.Verification{}, 0, vfs.ErrLater
		}
	}
	report := vfs.Verification{Ticket: v.ticket, Done: v.finished(), CheckedBytes: v.checkedBytes.Load(), Bytes: v.totalBytes.Load()}
	switch {
	case !report.Done:
		return report, 0, nil
	case errors.Is(v.err, context.Canceled):
		return report, 0, vfs.ErrLater // the server is stopping
	case errors.Is(v.err, errWithdrawn):
		return report, 0, errNotCommitted
	case v.err != nil:
		return report, 0, v.err
	}
	next := min(request.Cookie, uint64(len(v.files)))
	for budget := pagePathBytes; next < uint64(len(v.files)) && budget > 0 && len(report.Files) < pageFiles; next++ {
		report.Files = append(report.Files, v.files[next])
		budget -= len(v.files[next].Path) + len(v.files[next].Problem)
	}
	if next == uint64(len(v.files)) {
		next = 0
	}
	return report, next, nil
}

var errNotCommitted = vfs.Errorf(syscall.ENODATA, "it is not committed")
