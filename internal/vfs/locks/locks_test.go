package locks

import (
	"errors"
	"maps"
	"math/rand/v2"
	"syscall"
	"testing"

	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/internal/vfs"
)

// The model has a lock type for each byte. Its last byte stands for all later ones.
const modelBytes, modelClients = 12, 3

type holder struct {
	file          int
	client, owner uint64
	flock         bool
}

type model map[holder][modelBytes]vfs.LockType

func (m model) paint(h holder, lock vfs.Lock) {
	bytes := m[h]
	for at := lock.First; at <= min(lock.Last, modelBytes-1); at++ {
		bytes[at] = lock.Type
	}
	if m[h] = bytes; bytes == [modelBytes]vfs.LockType{} {
		delete(m, h)
	}
}

func (m model) conflicts(h holder, lock vfs.Lock) bool {
	for other, bytes := range m {
		for at := lock.First; at <= min(lock.Last, modelBytes-1) && other != h && other.file == h.file && other.flock == h.flock; at++ {
			if min(bytes[at], lock.Type) != vfs.Unlocked && max(bytes[at], lock.Type) == vfs.Exclusive {
				return true
			}
		}
	}
	return false
}

func (m model) ranges() (n int) {
	for _, bytes := range m {
		for at, lockType := range bytes {
			if lockType != vfs.Unlocked && (at == 0 || bytes[at-1] != lockType) {
				n++
			}
		}
	}
	return n
}

func randomLock(rng *rand.Rand) (holder, vfs.Lock) {
	h := holder{rng.IntN(2), rng.Uint64N(modelClients), rng.Uint64N(2), rng.IntN(4) == 0}
	a, b := rng.Int64N(modelBytes), rng.Int64N(modelBytes)
	lock := vfs.Lock{Type: vfs.LockType(rng.IntN(3)), Flock: h.flock, Owner: h.owner, First: min(a, b), Last: max(a, b)}
	if h.flock {
		lock.First = 0
	}
	if h.flock || lock.Last == modelBytes-1 {
		lock.Last = vfs.LockToEnd
	}
	return h, lock
}

func TestAgreesWithAModelOfEachByte(t *testing.T) {
	rng, table, want := testenv.Rand(t), New[int](Limits{}), model{}
	for step := range 10000 {
		h, lock := randomLock(rng)
		switch rng.IntN(30) {
		case 0:
			table.ReleaseClient(h.client)
			maps.DeleteFunc(want, func(o holder, _ [modelBytes]vfs.LockType) bool { return o.client == h.client })
		case 1:
			table.ReleaseFile(h.file, h.client)
			maps.DeleteFunc(want, func(o holder, _ [modelBytes]vfs.LockType) bool { return o.client == h.client && o.file == h.file })
		default:
			conflict := want.conflicts(h, lock)
			if found, err := table.Test(h.file, h.client, lock); err != nil || (found.Type != vfs.Unlocked) != conflict {
				t.Fatalf("step %d: Test(%+v) = %+v, %v", step, lock, found, err)
			}
			if err := table.Set(h.file, h.client, lock); !errors.Is(err, map[bool]error{true: syscall.EAGAIN}[conflict]) {
				t.Fatalf("step %d: Set(%+v) = %v", step, lock, err)
			}
			if !conflict {
				want.paint(h, lock)
			} else if h.flock {
				delete(want, h)
			}
		}
		got, counted := model{}, 0
		for client := range uint64(modelClients) {
			counted += table.count(client)
			for _, held := range table.Held(client) {
				got.paint(holder{held.File, client, held.Lock.Owner, held.Lock.Flock}, held.Lock)
			}
		}
		if !maps.Equal(got, want) || table.Len() != want.ranges() || counted != want.ranges() {
			t.Fatalf("step %d: %d ranges %v, want %d ranges %v", step, table.Len(), got, want.ranges(), want)
		}
	}
	for client := range uint64(modelClients) {
		table.ReleaseClient(client)
	}
	if len(table.files)+len(table.clients) != 0 {
		t.Fatalf("an empty table keeps %v and %v", table.files, table.clients)
	}
}

func TestLimitsAndMalformedLocks(t *testing.T) {
	table := New[string](Limits{Total: 3, PerClient: 2})
	for i, step := range []struct {
		client      uint64
		lockType    vfs.LockType
		first, last int64
		want        error
	}{
		{1, vfs.Shared, 0, 9, nil},
		{1, vfs.Shared, 20, 29, nil},
		{1, vfs.Shared, 40, 49, syscall.ENOLCK},
		{1, vfs.Unlocked, 5, 5, syscall.ENOLCK}, // a split needs room too
		{2, vfs.Shared, 0, 9, nil},
		{3, vfs.Shared, 0, 9, syscall.ENOLCK},
		{1, vfs.Shared, 10, 19, nil}, // a join makes room
		{3, vfs.Shared, 0, 9, nil},
		{1, vfs.Shared, -1, 9, syscall.EINVAL},
		{1, vfs.Shared, 9, 8, syscall.EINVAL},
		{1, vfs.Exclusive + 1, 0, 9, syscall.EINVAL},
	} {
		if err := table.Set("f", step.client, vfs.Lock{Type: step.lockType, First: step.first, Last: step.last}); !errors.Is(err, step.want) {
			t.Fatalf("step %d: got %v, want %v", i, err, step.want)
		}
	}
	if held := table.HeldOn("f", 1); len(held) != 1 || held[0].First != 0 || held[0].Last != 29 {
		t.Fatalf("client 1 holds %+v", held)
	}
}
