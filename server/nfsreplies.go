package server

import (
	"hash/maphash"
	"net/netip"
	"sync"
	"time"

	"github.com/hashicorp/golang-lru/v2/simplelru"

	"github.com/crfs/crfs/internal/rpc/nfs3"
)

const (
	nfsRepliesKept   = 16384 // of WRITEs, and as many of other calls: 20 MB in all
	nfsReplyLifetime = 120 * time.Second
)

// nfsReplyKey recognises a call that is sent again. It leaves out the client's
// port, which changes when an RDMA client reconnects.
type nfsReplyKey struct {
	host      netip.Addr
	transport string
	uid       uint32
	xid       uint32
	procedure uint32
	contents  uint64 // a hash of the arguments and the payload
}

var nfsHashSeed = maphash.MakeSeed()

func (c *nfsCall) replyKey() nfsReplyKey {
	var hash maphash.Hash
	hash.SetSeed(nfsHashSeed)
	_, _ = hash.Write(c.req.Args) // it cannot fail
	if c.in.Runs == nil {
		_, _ = hash.Write(c.in.Data)
	}
	for _, run := range c.in.Runs {
		maphash.WriteComparable(&hash, run.Sum)
	}
	return nfsReplyKey{
		host: c.conn.peer.Addr.Addr(), transport: c.conn.peer.Transport,
		uid: c.who.UID, xid: c.req.XID, procedure: c.req.Number, contents: hash.Sum64(),
	}
}

type nfsReply struct {
	done     sync.WaitGroup
	results  []byte
	finished time.Time
}

// nfsReplyCache is the duplicate request cache. A client that hears no answer
// sends its call again; running it twice would fail a REMOVE that had worked,
// or let an old WRITE undo a newer one.
type nfsReplyCache struct {
	mu      sync.Mutex
	running map[nfsReplyKey]*nfsReply // as many as the transports allow calls
	// A checkpoint's flood of WRITEs must not push the other replies out.
	writes, others *simplelru.LRU[nfsReplyKey, *nfsReply]
}

func newNFSReplyCache() *nfsReplyCache {
	return &nfsReplyCache{
		running: map[nfsReplyKey]*nfsReply{},
		writes:  nfsBoundedMap[nfsReplyKey, *nfsReply](nfsRepliesKept),
		others:  nfsBoundedMap[nfsReplyKey, *nfsReply](nfsRepliesKept),
	}
}

func nfsBoundedMap[K comparable, V any](limit int) *simplelru.LRU[K, V] {
	bounded, err := simplelru.NewLRU[K, V](limit, nil)
	if err != nil {
		panic(err) // the limit is a positive constant
	}
	return bounded
}

// once returns the results of the call that key names, and runs it only if it
// has not been seen. Results that are not final are not remembered.
//
// A duplicate of a running call waits for it. Dropping it would cost the client
// a whole time-out, since the first answer goes to a connection that has died.
func (r *nfsReplyCache) once(key nfsReplyKey, run func() (results []byte, final bool)) (results []byte, duplicate bool) {
	finished := r.others
	if key.procedure == nfs3.ProcWrite {
		finished = r.writes
	}
	r.mu.Lock()
	reply := r.running[key]
	if old, ok := finished.Peek(key); ok && time.Since(old.finished) < nfsReplyLifetime {
		reply = old
	}
	if reply != nil {
		r.mu.Unlock()
		reply.done.Wait()
		return reply.results, true
	}
	reply = &nfsReply{}
	reply.done.Add(1)
	r.running[key] = reply
	r.mu.Unlock()

	results, final := run()

	r.mu.Lock()
	defer r.mu.Unlock()
	reply.results, reply.finished = results, time.Now()
	reply.done.Done()
	delete(r.running, key)
	if final {
		finished.Add(key, reply)
	}
	return results, false
}
