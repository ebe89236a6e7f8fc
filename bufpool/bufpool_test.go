package bufpool

import (
	"bytes"
	"context"
	"errors"
	"slices"
	"testing"
	"testing/synctest"

	"github.com/crfs/crfs/internal/sys/offheap"
	"github.com/crfs/crfs/internal/testenv"
)

const largest = 64 << 10

func newPool(t *testing.T, buffers int) *Pool {
	pool, err := New(buffers*largest, largest)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		if err := pool.Close(); err != nil {
			t.Error(err)
		}
	})
	return pool
}

func TestBuffersNeverOverlapAndJoinAgain(t *testing.T) {
	pool, random := newPool(t, 4), testenv.Rand(t)
	var lent [][]byte
	giveBack := func(i int) {
		if buffer := lent[i]; bytes.Count(buffer, buffer[:1]) != len(buffer) {
			t.Fatal("another owner wrote to a buffer")
		}
		pool.Put(lent[i])
		lent = slices.Delete(lent, i, i+1)
	}
	for step := range 3000 {
		sizeBytes := 1 + random.IntN(largest>>random.IntN(5))
		buffer := pool.TryGet(sizeBytes)
		if buffer == nil {
			giveBack(random.IntN(len(lent)))
			continue
		}
		if len(buffer) != sizeBytes || offheap.Address(buffer)%pageBytes != 0 {
			t.Fatalf("asked for %d bytes, got %d at %#x", sizeBytes, len(buffer), offheap.Address(buffer))
		}
		copy(buffer, bytes.Repeat([]byte{byte(step)}, sizeBytes))
		lent = append(lent, buffer)
	}
	for len(lent) > 0 {
		giveBack(0)
	}
	for range 4 {
		buffer := pool.TryGet(largest)
		if buffer == nil {
			t.Fatal("small buffers stranded memory")
		}
		defer pool.Put(buffer)
	}
	if pool.TryGet(1) != nil {
		t.Error("the pool passed its bound")
	}
}

func TestALargeWaiterIsNotOvertakenUntilItGivesUp(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		pool := newPool(t, 1)
		defer pool.Put(pool.TryGet(1))
		ctx, giveUp := context.WithCancel(t.Context())
		go func() {
			if _, err := pool.Get(ctx, largest); !errors.Is(err, context.Canceled) {
				t.Errorf("the large Get: %v", err)
			}
		}()
		synctest.Wait()
		small := make(chan []byte, 1)
		go func() {
			buffer, _ := pool.Get(t.Context(), 1)
			small <- buffer
		}()
		if synctest.Wait(); len(small) > 0 {
			t.Error("a small Get overtook the large one")
		}
		giveUp()
		pool.Put(<-small)
	})
}

func TestMisuseIsRefused(t *testing.T) {
	if _, err := New(largest-1, largest); err == nil {
		t.Error("made a pool too small for its buffers")
	}
	pool := newPool(t, 1)
	if _, err := pool.Get(t.Context(), largest+1); err == nil {
		t.Error("lent a buffer past the limit")
	}
	buffer := pool.TryGet(1)
	if pool.Close() == nil {
		t.Fatal("closed with a buffer on loan")
	}
	pool.Put(buffer)
	defer func() {
		if recover() == nil {
			t.Error("took the same buffer back twice")
		}
	}()
	pool.Put(buffer)
}
