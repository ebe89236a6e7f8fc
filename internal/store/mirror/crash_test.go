package mirror

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/crfs/crfs/internal/store/medium"
	"github.com/crfs/crfs/internal/store/medium/sim"
	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/internal/testenv/rig"
)

// ledger is the smallest store: each writer keeps replacing one value. It writes
// the next version beside the last, fences, writes a record that points to it,
// and fences again.
type ledger struct {
	acknowledged [writers]atomic.Uint64
}

const (
	writers     = 3
	valueBytes  = 256 << 10 // the room for one version
	recordBytes = 16
)

var filler = testenv.Bytes(7, 2*valueBytes)

func value(writer int, version uint64) []byte {
	lengths := []int{100, 4096, 5000, 70001}
	return filler[(version*31+uint64(writer)*977)%valueBytes:][:lengths[version%4]]
}

// valueAt puts one of the values across the boundary between two windows.
func valueAt(writer int, version uint64) int64 {
	return windowBytes - unitBytes + (int64(writer)*2+int64(version%2)-2)*valueBytes
}

func recordAt(writer int, version uint64) medium.Range {
	return medium.Range{Offset: testRoots.Offset + (int64(writer)*2+int64(version%2))*unitBytes, Length: recordBytes}
}

func record(version uint64) []byte {
	b := binary.BigEndian.AppendUint64(nil, version)
	return binary.BigEndian.AppendUint64(b, uint64(crc32.ChecksumIEEE(b)))
}

func recorded(t testing.TB, m medium.Medium, writer int) (newest uint64) {
	for slot := range uint64(2) {
		b := read(t, m, recordAt(writer, slot))
		if version := binary.BigEndian.Uint64(b); bytes.Equal(b, record(version)) {
			newest = max(newest, version)
		}
	}
	return newest
}

func (l *ledger) replace(m medium.Medium, writer int, version uint64) error {
	data, offset := value(writer, version), valueAt(writer, version)
	var err error
	if memory := m.Memory(); memory != nil && version%3 == 0 { // as a client places it
		copy(memory[offset:], data)
		err = m.WriteBack(offset, int64(len(data)))
	} else {
		err = m.WriteAt(data, offset)
	}
	if err == nil {
		err = m.Fence()
	}
	if err == nil {
		err = commit(m, record(version), recordAt(writer, version).Offset)
	}
	if err == nil {
		l.acknowledged[writer].Store(version)
	}
	return err
}

// run writes until stop, which it waits for.
func (l *ledger) run(t *testing.T, p *Primary) (stop func()) {
	var running sync.WaitGroup
	var stopping atomic.Bool
	for writer := range writers {
		running.Go(func() {
			for version := recorded(t, p, writer) + 1; !stopping.Load(); version++ {
				if err := l.replace(p, writer, version); err != nil {
					if p.Err() == nil {
						t.Error(err)
					}
					return
				}
			}
		})
	}
	stop = func() { stopping.Store(true); running.Wait() }
	t.Cleanup(func() { check(t, p.Close()); stop() })
	return stop
}

func (l *ledger) awaitProgress(t *testing.T) {
	t.Helper()
	for writer := range writers {
		goal := l.acknowledged[writer].Load() + 4
		rig.Eventually(t, "writes go on", func() bool { return l.acknowledged[writer].Load() >= goal })
	}
}

// audit crashes m, and says what a server promoted on the remains would lack.
func (l *ledger) audit(t testing.TB, m *sim.Medium, rng *rand.Rand) (promotable bool, err error) {
	var owed [writers]uint64
	for writer := range owed {
		owed[writer] = l.acknowledged[writer].Load()
	}
	image := m.Crash(rng)
	defer func() { _ = image.Close() }()
	if label, err := ReadLabel(image); err != nil || label.Role != Current {
		return false, nil
	}
	for writer, acknowledged := range owed {
		version := recorded(t, image, writer)
		want := value(writer, version)
		if version < acknowledged {
			return true, fmt.Errorf("writer %d has version %d, but %d was acknowledged", writer, version, acknowledged)
		}
		if version > 0 && !bytes.Equal(read(t, image, medium.Range{Offset: valueAt(writer, version), Length: int64(len(want))}), want) {
			return true, fmt.Errorf("writer %d has a record of version %d without its data", writer, version)
		}
	}
	return true, nil
}

// auditor audits a mirror at each of its fences.
type auditor struct {
	mu          sync.Mutex
	rng         *rand.Rand
	audits      int
	staleAudits int
	fault       error
}

func (a *auditor) watch(t *testing.T, l *ledger, m *sim.Medium, keep func() bool) *sim.Medium {
	m.OnFence(func(int) bool {
		a.mu.Lock()
		defer a.mu.Unlock()
		promotable, err := l.audit(t, m, a.rng)
		if a.audits++; !promotable {
			a.staleAudits++
		}
		if a.fault == nil {
			a.fault = err
		}
		return keep == nil || keep()
	})
	return m
}

func (a *auditor) result() (audits, stale int, fault error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.audits, a.staleAudits, a.fault
}

func TestAMirrorThatCallsItselfCurrentSurvivesACrashAtEveryFence(t *testing.T) {
	eachSetup(t, func(t *testing.T, s setup) {
		first, second := newPair(t, s)
		l, a, rng := &ledger{}, &auditor{rng: testenv.Rand(t)}, testenv.Rand(t)
		a.watch(t, l, second.medium, nil)

		first.unplug()
		p := first.serve(nil)
		stop := l.run(t, p)
		l.awaitProgress(t)
		first.cut.Store(false)
		awaitState(t, p, InStep)
		l.awaitProgress(t)
		_, staleInCatchUp, _ := a.result()

		for round := range testenv.Number(t, "CRFS_MIRROR_ROUNDS", 6) {
			switch round % 3 {
			case 0:
				first.unplug()
				first.cut.Store(false)
			case 1:
				second.powerCycle(func(m *sim.Medium) *sim.Medium { return a.watch(t, l, m.Crash(rng), nil) })
			case 2:
				check(t, p.Close())
				stop()
				first.powerCycle(func(m *sim.Medium) *sim.Medium { return m.Crash(rng) })
				p = first.serve(nil)
				stop = l.run(t, p)
			}
			l.awaitProgress(t)
		}
		stop()
		audits, stale, fault := a.result()
		t.Logf("%d crash states", audits)
		check(t, fault)
		if staleInCatchUp == 0 || stale != staleInCatchUp {
			t.Errorf("the mirror was stale at %d fences of its catch-up, and at %d later", staleInCatchUp, stale-staleInCatchUp)
		}
		if promotable, err := l.audit(t, second.medium, nil); !promotable || err != nil {
			t.Errorf("at the end: promotable %v, %v", promotable, err)
		}
		if stats := first.copy.Stats(); !s.used(stats) {
			t.Errorf("writes took another path: %+v", stats)
		}
	})
}

func TestTheAuditNoticesAMirrorThatSkipsFlushes(t *testing.T) {
	eachSetup(t, func(t *testing.T, s setup) {
		first, second := newPair(t, s)
		p := first.serve(nil)
		awaitState(t, p, InStep)
		l, a, keep := &ledger{}, &auditor{rng: testenv.Rand(t)}, false
		a.watch(t, l, second.medium, func() bool { keep = !keep; return keep })
		l.run(t, p)
		rig.Eventually(t, "an audit fails", func() bool { _, _, fault := a.result(); return fault != nil })
	})
}

func TestARestartReconcilesTheRootsAndSparesTheData(t *testing.T) {
	eachSetup(t, func(t *testing.T, s setup) {
		first, second := newPair(t, s.patient())
		p := first.serve(nil)
		awaitState(t, p, InStep)
		data := testenv.Bytes(1, 3<<20+5)
		check(t, commit(p, data, testData.Offset))
		requireTwins(t, first, second)
		check(t, p.Close())

		// Each copy kept an unacknowledged record that the other lost.
		check(t, commit(first.medium, []byte("only here"), testRoots.Offset))
		check(t, commit(second.medium, []byte("only there"), testRoots.Offset+unitBytes))
		first.medium.Flip(testData.Offset + 100)

		// A store that never writes, because it cannot be opened, harms nothing.
		before := second.medium.Fences()
		check(t, first.lead(nil).Close())
		if second.medium.Fences() != before {
			t.Error("the mirror was touched before the first write")
		}

		p = first.serve(nil)
		valid := func(b []byte) bool { return bytes.Equal(b, data[7:][:len(b)]) }
		if p.Repair(testData.Offset+8, 1000, valid) == nil {
			t.Error("bytes that are not valid were taken")
		}
		second.medium.Flip(testData.Offset + 1) // beside the block, in the same unit
		check(t, p.Repair(testData.Offset+7, 2<<20, valid))
		second.medium.Flip(testData.Offset + 1)
		requireTwins(t, first, second)
	})
}

func TestCatchUpCopiesOnlyWhatDiffers(t *testing.T) {
	eachSetup(t, func(t *testing.T, s setup) {
		first, second := newPair(t, s.patient())
		data := testenv.Bytes(1, int(testData.Length))
		check(t, commit(first.medium, data, testData.Offset))
		check(t, commit(second.medium, []byte("a record that diverges"), testRoots.Offset))
		if memory := second.medium.Memory(); memory != nil {
			copy(memory[testData.Offset:], data[:3*pieceBytes]) // equal, but never flushed
		} else {
			check(t, second.medium.WriteAt(data[:3*pieceBytes], testData.Offset))
		}
		awaitState(t, first.serve(nil), InStep)
		requireTwins(t, first, second)
		if stats := first.copy.Stats(); stats.SkippedBytes != 3*pieceBytes || int64(stats.CopiedBytes) != pieceBytes+testRoots.Length {
			t.Errorf("got %+v", stats)
		}
	})
}

func TestCatchUpGoesAroundWhatCannotBeRead(t *testing.T) {
	eachSetup(t, func(t *testing.T, s setup) {
		first, second := newPair(t, s)
		check(t, commit(first.medium, testenv.Bytes(1, int(testData.Length)), testData.Offset))
		bad := first.medium.Info().Units(testData.Offset+pieceBytes+5*unitBytes, 1)
		check(t, commit(second.medium, read(t, first.medium, bad), bad.Offset))
		first.medium.Inject(func(op sim.Op, offset, length int64) error {
			if op == sim.Read && overlaps(bad, medium.Range{Offset: offset, Length: length}) {
				return errors.New("a bad sector")
			}
			return nil
		})
		awaitState(t, first.serve(nil), InStep)
		requireTwins(t, first, second)
	})
}
