package shm

import (
	"context"

	"github.com/crfs/crfs/internal/rpc/fabric"
)

func (c *conn) Send(ctx context.Context, head, body, tail []byte) error {
	if err := fabric.CheckMessage(len(head)+len(body)+len(tail), c.messageBytes); err != nil {
		return err
	}
	if err := c.Enter(); err != nil {
		return err
	}
	defer c.Leave()
	c.counters.Sends.Add(1)
	_, err := c.post(ctx, record{kind: recordMessage}, head, body, tail)
	return err
}

// post publishes a record, and returns the position that follows it.
func (c *conn) post(ctx context.Context, r record, inline ...[]byte) (end uint64, err error) {
	for _, part := range inline {
		r.inlineBytes += uint32(len(part))
	}
	sizeBytes := uint64(recordBytes(int(r.inlineBytes)))
	if err := c.lockRoom(ctx, sizeBytes); err != nil {
		return 0, err
	}
	*c.out.recordAt(c.sent) = r
	at := c.sent + uint64(recordHeaderBytes)
	for _, part := range inline {
		at = c.out.put(at, part)
	}
	c.sent += sizeBytes
	end = c.sent
	tellRaceDetector()
	c.out.tail.Store(end)
	c.sendMu.Unlock()
	c.alert(r.kind >= recordRead)
	return end, nil
}

// lockRoom takes sendMu once the outgoing ring has sizeBytes free. A peer that
// lies about its head can spoil only its own messages.
func (c *conn) lockRoom(ctx context.Context, sizeBytes uint64) error {
	for {
		c.sendMu.Lock()
		neededHead := c.sent + sizeBytes - uint64(len(c.out.data))
		if !reached(c.seenHead, neededHead) {
			c.seenHead = c.out.head.Load()
		}
		if reached(c.seenHead, neededHead) {
			return nil
		}
		c.sendMu.Unlock()
		c.alert(true)
		if err := c.awaitHead(ctx, neededHead); err != nil {
			return err
		}
	}
}

func reached(position, goal uint64) bool { return int64(position-goal) >= 0 }

// alert rings the bell if the peer would not otherwise look at the ring in time.
func (c *conn) alert(urgent bool) {
	switch c.out.consumer.Load() {
	case consumerAsleep:
		if c.out.consumer.CompareAndSwap(consumerAsleep, consumerAway) || urgent {
			c.ring()
		}
	case consumerAway:
		if urgent {
			c.ring()
		}
	}
}

// ring wakes the peer, unless an unread bell is about to. Bells that piled up
// behind a busy peer would leave the socket no room for a registration.
func (c *conn) ring() {
	if c.out.rung.Swap(1) == 0 && !c.socket.ring() {
		c.out.rung.Store(0)
	}
}

// awaitHead waits until the peer has consumed all that lies before position.
func (c *conn) awaitHead(ctx context.Context, position uint64) error {
	defer tellRaceDetector()
	consumed := func() bool { return reached(c.out.head.Load(), position) }
	if c.sendSpinner.Until(consumed) {
		return nil
	}
	for {
		progress := c.nextProgress()
		c.out.producerAsleep.Store(1)
		if consumed() {
			return nil
		}
		c.counters.Sleeps.Add(1)
		select {
		case <-progress:
		case <-c.Done():
			if !consumed() {
				return c.Err()
			}
		case <-ctx.Done():
			return context.Cause(ctx)
		}
		if consumed() {
			return nil
		}
	}
}

func (c *conn) nextProgress() <-chan struct{} {
	c.progressMu.Lock()
	defer c.progressMu.Unlock()
	if c.progress == nil {
		c.progress = make(chan struct{})
	}
	return c.progress
}

func (c *conn) announceProgress() {
	c.progressMu.Lock()
	defer c.progressMu.Unlock()
	if c.progress != nil {
		close(c.progress)
		c.progress = nil
	}
}
