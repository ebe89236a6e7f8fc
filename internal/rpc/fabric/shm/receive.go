package shm

import (
	"context"

	"github.com/crfs/crfs/internal/rpc/fabric"
)

func (c *conn) Receive(ctx context.Context) (fabric.Message, error) {
	if err := c.Enter(); err != nil {
		return fabric.Message{}, err
	}
	defer c.Leave()
	for {
		if m, ok := c.inbox.Pop(); ok {
			return m, nil
		}
		if err := c.Err(); err != nil {
			return fabric.Message{}, err
		}
		var interrupted error
		if !c.pending() {
			interrupted = c.awaitRecords(ctx)
		}
		// Even when interrupted: the peer rang no bell for an operation that
		// it posted while this end was polling.
		if err := c.consume(); err != nil {
			return fabric.Message{}, err
		}
		if interrupted != nil {
			return fabric.Message{}, interrupted
		}
		if c.inbox.Empty() && ctx.Err() != nil {
			return fabric.Message{}, context.Cause(ctx)
		}
	}
}

func (c *conn) Release(m fabric.Message) {
	c.heldBuffers.Add(-1)
	c.buffers.put(m.Slot)
}

func (c *conn) pending() bool { return c.in.tail.Load() != c.consumed.Load() || !c.inbox.Empty() }

// awaitRecords returns when there may be something to consume.
func (c *conn) awaitRecords(ctx context.Context) error {
	defer c.in.consumer.Store(consumerAway)
	c.in.consumer.Store(consumerPolling)
	if c.receiveSpinner.Until(c.pending) {
		return nil
	}
	select {
	case <-c.arrived: // stale: what it announced is seen below
	default:
	}
	c.in.consumer.Store(consumerAsleep)
	if c.pending() {
		return nil
	}
	c.counters.Sleeps.Add(1)
	select {
	case <-c.arrived:
	case <-c.Done():
	case <-ctx.Done():
		return context.Cause(ctx)
	}
	return nil
}

// consume handles the records published so far: messages go to the inbox, and
// operations are carried out. After an error, no later record takes effect.
func (c *conn) consume() error {
	c.consumeMu.Lock()
	defer c.consumeMu.Unlock()
	head, tail := c.consumed.Load(), c.in.tail.Load()
	tellRaceDetector()
	if tail-head > uint64(len(c.in.data)) {
		return c.fail(errProtocol)
	}
	for head != tail && c.Err() == nil {
		r := *c.in.recordAt(head)
		if r.inlineBytes > uint32(c.messageBytes) || uint64(recordBytes(int(r.inlineBytes))) > tail-head {
			return c.fail(errProtocol)
		}
		if err := c.handle(r, head+uint64(recordHeaderBytes)); err != nil {
			return c.fail(err)
		}
		head += uint64(recordBytes(int(r.inlineBytes)))
		c.consumed.Store(head)
		tellRaceDetector()
		c.in.head.Store(head)
		if c.in.producerAsleep.Load() != 0 && c.in.producerAsleep.Swap(0) != 0 {
			c.ring()
		}
	}
	return nil
}

func (c *conn) handle(r record, inlineAt uint64) error {
	if r.kind != recordMessage {
		return c.role.execute(r, inlineAt)
	}
	buffer, slot, err := c.takeBuffer()
	if err != nil {
		return err
	}
	buffer = buffer[:r.inlineBytes]
	c.in.get(buffer, inlineAt)
	c.inbox.Push(fabric.Message{Bytes: buffer, Slot: slot})
	return nil
}

// deliverNotice tells Receive of a WRITE with immediate.
func (c *conn) deliverNotice(immediate, writtenBytes uint32) error {
	_, slot, err := c.takeBuffer()
	if err == nil {
		c.inbox.Push(fabric.Message{WasWrite: true, Immediate: immediate, WrittenBytes: int(writtenBytes), Slot: slot})
	}
	return err
}

func (c *conn) takeBuffer() (buffer []byte, slot int, err error) {
	if limit := c.buffers.ReceivesPerConn; limit == 0 || int(c.heldBuffers.Load()) < limit {
		buffer, slot = c.buffers.take()
	}
	if buffer == nil {
		c.counters.Overruns.Add(1)
		return nil, 0, fabric.ErrNotReady
	}
	c.heldBuffers.Add(1)
	return buffer, slot, nil
}
