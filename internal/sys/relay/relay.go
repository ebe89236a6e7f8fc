// Package relay serves a stream of requests with as few hand-offs as it can.
//
// One worker at a time has the turn to receive. It serves the request that it
// received, while the bytes are in its cache. Waking another worker costs more
// than a quick request does, so it first passes the turn on only if the last
// request of the same kind was slow. A timer, which runs only while requests
// arrive, makes up for a wrong guess.
package relay

import (
	"sync"
	"sync/atomic"
	"time"
)

const (
	// A request shorter than this is over before another goroutine could wake.
	quick = 50 * time.Microsecond
	// A request that moves this much is never quick.
	bulkBytes = 256 << 10
	// unattendedLimit is how often a busy stream is checked for a request that
	// was taken for quick, and keeps the others waiting.
	unattendedLimit = time.Millisecond
	// maxIdleWorkers is how many goroutines, with their grown stacks, are kept
	// between requests.
	maxIdleWorkers = 2
)

var epoch = time.Now()

// Limit bounds the requests that are served without the turn. At the limit a
// worker keeps the turn, which holds the sender back.
type Limit struct {
	PerRelay, Shared int64
	serving          atomic.Int64
}

// Relay is the workers of one stream.
type Relay struct {
	limit   *Limit
	done    <-chan struct{}
	work    func(*Relay)
	turn    chan struct{}
	workers sync.WaitGroup
	serving atomic.Int64 // workers that passed the turn and have not finished
	idle    atomic.Int64
	slow    [64]atomic.Bool // by kind, with collisions

	mu         sync.Mutex
	timer      *time.Timer
	ticking    bool
	kept       uint64 // requests served with the turn kept
	seen       uint64 // kept, at the last tick
	unattended uint64 // the number of the request that has the turn, or 0
}

// Run returns when every worker has. Each runs work, which starts with the
// turn, and receives and calls Serve until either fails. Idle workers leave when
// done is closed.
func Run(done <-chan struct{}, limit *Limit, work func(*Relay)) {
	r := &Relay{limit: limit, done: done, work: work, turn: make(chan struct{})}
	r.timer = time.AfterFunc(time.Hour, r.tick)
	r.timer.Stop()
	work(r)
	r.workers.Wait()
}

// Serve calls serve, and reports whether the worker has the turn after it. If
// not, the worker must return.
func (r *Relay) Serve(kind uint32, transferBytes int, serve func()) (hasTurn bool) {
	slow := &r.slow[kind%uint32(len(r.slow))]
	wasSlow, bulk := slow.Load(), transferBytes >= bulkBytes
	passed := (wasSlow || bulk) && r.pass()
	var number uint64
	if !passed {
		number = r.keepTurn()
	}
	began := time.Since(epoch)
	serve()
	if isSlow := time.Since(epoch)-began > quick; isSlow != wasSlow && !bulk {
		slow.Store(isSlow)
	}
	return !passed && r.resume(number) || r.await()
}

// pass gives the turn to another worker, unless that is past the limit.
func (r *Relay) pass() bool {
	if r.serving.Load()+1 >= r.limit.PerRelay {
		return false
	}
	if r.limit.serving.Add(1) > r.limit.Shared {
		r.limit.serving.Add(-1)
		return false
	}
	r.serving.Add(1)
	select {
	case r.turn <- struct{}{}:
	default:
		r.workers.Go(func() { r.work(r) })
	}
	return true
}

// await follows each pass, and reports whether the worker has the turn again.
func (r *Relay) await() bool {
	r.serving.Add(-1)
	r.limit.serving.Add(-1)
	defer r.idle.Add(-1)
	if r.idle.Add(1) > maxIdleWorkers {
		return false
	}
	select {
	case <-r.turn:
		return true
	case <-r.done:
		return false
	}
}

func (r *Relay) keepTurn() (number uint64) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.kept++
	r.unattended = r.kept
	if !r.ticking {
		r.ticking, r.seen = true, r.kept
		r.timer.Reset(unattendedLimit)
	}
	return r.kept
}

// resume reports whether the request that kept the turn still has it.
func (r *Relay) resume(number uint64) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	kept := r.unattended == number
	if kept {
		r.unattended = 0
	}
	return kept
}

func (r *Relay) tick() {
	r.mu.Lock()
	defer r.mu.Unlock()
	next := unattendedLimit
	if r.unattended == r.seen {
		if r.pass() {
			r.unattended = 0
		} else {
			next *= 50 // at the limit, which may last
		}
	}
	if r.ticking = r.unattended != 0 || r.kept != r.seen; r.ticking {
		r.timer.Reset(next)
	}
	r.seen = r.kept
}
