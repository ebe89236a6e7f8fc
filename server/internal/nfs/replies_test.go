package nfs

import (
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/crfs/crfs/internal/rpc/nfs3"
)

func equal[T comparable](t testing.TB, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s: got %.200v, want %.200v", what, any(got), any(want))
	}
}

func TestDuplicateWaitsForTheRunningCall(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		cache, finish, runs := newReplyCache(), make(chan struct{}), 0
		var callers sync.WaitGroup
		for range 3 {
			callers.Go(func() {
				results, _ := cache.once(replyKey{}, func() ([]byte, bool) {
					runs++
					<-finish
					return []byte("done"), true
				})
				equal(t, "results", string(results), "done")
			})
		}
		synctest.Wait()
		close(finish)
		callers.Wait()
		equal(t, "runs", runs, 1)
	})
}

func TestReplyCacheIsBounded(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		cache := newReplyCache()
		seen := func(procedure, xid uint32) bool {
			_, duplicate := cache.once(replyKey{procedure: procedure, xid: xid}, func() ([]byte, bool) { return nil, true })
			return duplicate
		}
		seen(nfs3.ProcRemove, 0)
		for xid := range uint32(repliesKept + 1) {
			seen(nfs3.ProcWrite, xid)
		}
		equal(t, "replies held", cache.writes.Len()+cache.others.Len()+len(cache.running), repliesKept+1)
		equal(t, "the oldest WRITE is known", seen(nfs3.ProcWrite, 0), false)
		equal(t, "the older REMOVE is known", seen(nfs3.ProcRemove, 0), true)
		time.Sleep(replyLifetime)
		equal(t, "it is known after its lifetime", seen(nfs3.ProcRemove, 0), false)
	})
}
