package fabric

import "sync"

// Lifetime is how a connection ends. End fails it at once, from anywhere. Then
// one goroutine calls AwaitIdle, frees what operations were using, and calls Finish.
type Lifetime struct {
	done, finished chan struct{}
	once           sync.Once
	err            error
	operations     sync.RWMutex
}

// NewLifetime returns the lifetime of a live connection.
func NewLifetime() *Lifetime {
	return &Lifetime{done: make(chan struct{}), finished: make(chan struct{})}
}

// End records the first cause that it is given, and returns Err.
func (l *Lifetime) End(cause error) error {
	l.once.Do(func() {
		l.err = Ended(cause)
		close(l.done)
	})
	return l.err
}

// Done implements [Conn].
func (l *Lifetime) Done() <-chan struct{} { return l.done }

// Err implements [Conn].
func (l *Lifetime) Err() error {
	select {
	case <-l.done:
		return l.err
	default:
		return nil
	}
}

// Enter starts an operation, unless the connection has ended. The operation
// must not wait for anything without also waiting for Done, and ends by Leave.
func (l *Lifetime) Enter() error {
	if l.Err() != nil || !l.operations.TryRLock() {
		return l.Err()
	}
	return nil
}

// Leave ends an operation.
func (l *Lifetime) Leave() { l.operations.RUnlock() }

// AwaitIdle waits for the connection to end, and then for its operations to leave.
func (l *Lifetime) AwaitIdle() {
	<-l.done
	l.operations.Lock()
}

// Finish says that the peer can no longer touch this end's memory.
func (l *Lifetime) Finish() { close(l.finished) }

// AwaitFinish waits for Finish.
func (l *Lifetime) AwaitFinish() { <-l.finished }
