package mirror

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/crfs/crfs/internal/store/medium"
	"github.com/crfs/crfs/internal/store/medium/sim"
	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/internal/vfs"
	"github.com/crfs/crfs/persist"
)

func checkpointData(step uint64) []byte {
	return append(fmt.Appendf(nil, "%8d", step), value(0, step)...)
}

// saveCheckpoint replaces the file "latest", as a job would.
func saveCheckpoint(store *persist.Store, step uint64) error {
	export, err := store.Export("")
	if err != nil {
		return err
	}
	name := fmt.Sprint("step", step)
	file, _, err := export.Create(vfs.Cred{}, export.Root(), name, 0o644, vfs.Write)
	if err != nil {
		return err
	}
	_, err = file.Write(vfs.NewBatch(checkpointData(step), 0))
	if err = errors.Join(err, file.Close(vfs.Complete)); err != nil {
		return err
	}
	return export.Rename(vfs.Cred{}, export.Root(), name, export.Root(), "latest", vfs.Replace)
}

// promoteImage opens what a crash left of a mirror, and looks for a checkpoint
// no older than the one acknowledged.
func promoteImage(image *sim.Medium, acknowledged uint64) error {
	if report, err := persist.Check(image, false); err != nil || len(report.Damage) > 0 {
		return errors.Join(err, fmt.Errorf("the checker found %+v", report.Damage))
	}
	store, err := persist.Open(image, persist.Options{})
	if err != nil {
		return err
	}
	defer func() { _ = store.Close() }()
	export, err := store.Export("")
	if err != nil {
		return err
	}
	entry, err := export.Lookup(vfs.Cred{}, export.Root(), "latest")
	if err != nil {
		return err
	}
	file, _, err := export.Open(vfs.Cred{}, entry.Handle, vfs.Read)
	if err != nil {
		return err
	}
	got, step := make([]byte, entry.Attr.Size), uint64(0)
	if _, err := file.Read(got, 0); err != nil {
		return err
	}
	if _, err := fmt.Sscan(string(got[:min(8, len(got))]), &step); err != nil || step < acknowledged || !bytes.Equal(got, checkpointData(step)) {
		return fmt.Errorf("found %d bytes of step %d, after step %d was acknowledged", len(got), step, acknowledged)
	}
	return nil
}

func TestARealStoreOpensOnTheMirrorAfterACrashAtAnyFence(t *testing.T) {
	eachSetup(t, func(t *testing.T, s setup) {
		first, second := newPair(t, s)
		label := first.copy.Label()
		check(t, persist.Format(first.medium, persist.FormatOptions{Force: true, JournalBytes: 32 << 10})) // it wraps soon
		check(t, WriteLabel(first.medium, label))

		var acknowledged atomic.Uint64
		var auditing sync.Mutex
		rng, promotions := testenv.Rand(t), 0
		second.medium.OnFence(func(int) bool {
			auditing.Lock()
			defer auditing.Unlock()
			owed := acknowledged.Load()
			image := second.medium.Crash(rng)
			defer func() { _ = image.Close() }()
			if label, err := ReadLabel(image); err == nil && label.Role == Current && owed > 0 {
				promotions++
				if err := promoteImage(image, owed); err != nil {
					t.Error(err)
				}
			}
			return true
		})

		step, crashes := uint64(0), testenv.Rand(t)
		for range testenv.Number(t, "CRFS_MIRROR_ROUNDS", 4) {
			p, store := first.openStore()
			for inStep := 0; inStep < 5; {
				step++
				check(t, saveCheckpoint(store, step))
				if acknowledged.Store(step); p.State() == InStep {
					inStep++
				}
			}
			step++
			image := cutPowerDuring(first.medium, p, crashes, func() { _ = saveCheckpoint(store, step) })
			_ = store.Close() // it has lost its medium
			first.powerCycle(func(*sim.Medium) *sim.Medium { return image })
		}
		second.copy.Unfollow()
		if t.Logf("%d promotions", promotions); promotions == 0 {
			t.Error("the mirror was never current")
		}
	})
}

// cutPowerDuring stops the primary at one of the next three fences, and returns
// what is left of its medium.
func cutPowerDuring(m *sim.Medium, p *Primary, rng *rand.Rand, work func()) *sim.Medium {
	last := m.Fences() + 1 + rng.IntN(3)
	m.Inject(func(op sim.Op, _, _ int64) error {
		if op == sim.Fence && m.Fences() >= last {
			return errors.New("the power is cut")
		}
		return nil
	})
	work()
	_ = p.Close() // it cannot fail
	return m.Crash(rng)
}

// openStore opens a real store as the primary, and again if that was behind.
func (h *host) openStore() (*Primary, *persist.Store) {
	roots, err := persist.Roots(h.medium)
	check(h.t, err)
	for {
		p, err := h.copy.Lead(LeadOptions{Roots: roots, LastRecord: persist.LastRecord})
		check(h.t, err)
		stop := context.AfterFunc(p.ctx, func() { _ = p.Close() })
		store, err := persist.Open(p, persist.Options{})
		if stop(); errors.Is(p.Err(), ErrBehind) {
			continue
		}
		check(h.t, err)
		check(h.t, p.Opened(contents(store.InUse)))
		return p, store
	}
}

func TestALastRecordThatDecaysOnEitherCopyIsKept(t *testing.T) {
	eachSetup(t, func(t *testing.T, s setup) {
		first, second := newPair(t, s)
		label := first.copy.Label()
		check(t, persist.Format(first.medium, persist.FormatOptions{Force: true, JournalBytes: 256 << 10}))
		check(t, WriteLabel(first.medium, label))
		roots, err := persist.Roots(first.medium)
		check(t, err)
		mark := medium.Range{Offset: medium.LabelBytes + unitBytes, Length: unitBytes}
		for i, decaying := range []*host{first, second} {
			p, store := first.openStore()
			awaitState(t, p, InStep)
			oldMark := read(t, first.medium, mark)
			check(t, saveCheckpoint(store, uint64(i+1)))
			check(t, p.Close())
			_ = store.Close() // it has lost its medium
			// A tick may have moved the mark past the record, which then passes for no torn end.
			check(t, commit(first.medium, oldMark, mark.Offset))
			decaying.medium.Flip(roots[0].Offset + int64(bytes.LastIndex(read(t, decaying.medium, roots[0]), []byte("latest"))))

			p, store = first.openStore()
			check(t, errors.Join(store.Close(), p.Close()))
			for _, h := range []*host{first, second} {
				image := h.medium.Crash(nil)
				check(t, errors.Join(promoteImage(image, uint64(i+1)), image.Close()))
			}
		}
	})
}
