package objects

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"syscall"

	"golang.org/x/sync/errgroup"

	"github.com/crfs/crfs/internal/rpc/crfsproto"
	"github.com/crfs/crfs/internal/vfs"
)

// fanOut is how many parts of one read are fetched at once.
const fanOut = 8

// File is a file at the name server.
type File interface {
	Map(offset int64, length int) (crfsproto.Map, error)
	// Read has the name server itself supply bytes, wherever they are.
	Read(into []byte, offset int64) (int, error)
}

// ReadFile fills into, which is short only at the end of the file. What no data
// server gives is read from the name server, which knows whether it has moved,
// is lost, or must be waited for.
func (c *Client) ReadFile(ctx context.Context, file File, into []byte, offset int64) (total int, err error) {
	for total < len(into) {
		at := offset + int64(total)
		m, err := file.Map(at, len(into)-total)
		if err != nil {
			return 0, err
		}
		if m.End > offset+int64(len(into)) || m.End <= at && m.SizeBytes > at {
			return 0, errBadMap
		}
		step := into[total:max(total, int(m.End-offset))]
		filled, err := c.readMapped(ctx, file, m.Parts, step, at)
		if err != nil {
			return 0, err
		}
		if total += filled; filled < len(step) || m.End >= m.SizeBytes {
			break
		}
	}
	return total, nil
}

var errBadMap = errors.New("the name server's map is not of the bytes asked for")

func (c *Client) readMapped(ctx context.Context, file File, parts []crfsproto.Part, into []byte, offset int64) (int, error) {
	covered := 0
	for _, part := range parts {
		for _, r := range part.Ranges {
			if covered += r.Length; r.Offset < offset || r.Offset-offset > int64(len(into)-r.Length) {
				return 0, errBadMap
			}
		}
	}
	if covered < len(into) {
		clear(into)
	}
	var mu sync.Mutex
	filled := len(into) // less if the file is cut meanwhile
	err := each(parts, func(part crfsproto.Part) error {
		if len(part.Sources) > 0 {
			if !c.shunsAll(part.Sources) && c.getPart(ctx, part, into, offset) == nil {
				return nil
			}
			c.relayedReads.Add(1)
		}
		for _, r := range part.Ranges {
			at := int(r.Offset - offset)
			n, err := file.Read(into[at:][:r.Length], r.Offset)
			if err != nil {
				return err
			}
			if n < r.Length {
				mu.Lock()
				filled = min(filled, at+n)
				mu.Unlock()
			}
		}
		return nil
	})
	return filled, err
}

func (c *Client) shunsAll(sources []crfsproto.Source) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, source := range sources {
		if !c.server(source.Server).shunned() {
			return false
		}
	}
	return true
}

// Get fills the ranges of parts within into, which stands for a file from offset on.
func (c *Client) Get(ctx context.Context, parts []crfsproto.Part, into []byte, offset int64) error {
	return each(parts, func(part crfsproto.Part) error { return c.getPart(ctx, part, into, offset) })
}

func each(parts []crfsproto.Part, do func(crfsproto.Part) error) error {
	if len(parts) == 1 {
		return do(parts[0])
	}
	var group errgroup.Group
	group.SetLimit(fanOut)
	for _, part := range parts {
		group.Go(func() error { return do(part) })
	}
	return group.Wait()
}

// scratch holds parts whose ranges lie apart in the file.
var scratch = sync.Pool{New: func() any { return new([]byte) }}

func (c *Client) getPart(ctx context.Context, part crfsproto.Part, into []byte, offset int64) (err error) {
	var data []byte
	if len(part.Ranges) == 1 {
		data = into[part.Ranges[0].Offset-offset:][:part.Ranges[0].Length]
	} else {
		buffer, length := scratch.Get().(*[]byte), vfs.Part{Ranges: part.Ranges}.Length()
		defer scratch.Put(buffer)
		if cap(*buffer) < length {
			*buffer = make([]byte, length)
		}
		data = (*buffer)[:length]
	}
	for _, source := range part.Sources {
		if err = c.Fetch(ctx, source, data); err == nil {
			break
		}
	}
	for i := 0; err == nil && len(part.Ranges) > 1 && i < len(part.Ranges); i++ {
		r := part.Ranges[i]
		data = data[copy(into[r.Offset-offset:][:r.Length], data):]
	}
	return err
}

// Fetch fills into with the bytes that a source's right covers.
func (c *Client) Fetch(ctx context.Context, source crfsproto.Source, into []byte) error {
	err := c.transfer(ctx, source.Server, func(ctx context.Context, conn *Conn) error {
		for done := 0; done < len(into); {
			step := into[done:min(len(into), done+max(1, conn.conn.MaxPayloadBytes()))]
			args := crfsproto.Read{Range: crfsproto.Range{ID: crfsproto.OpenID(source.Right.ID), Offset: int64(source.Right.Skip + done)}}
			n, err := conn.data.Read(ctx, conn.with(source.Right), args, step)
			if err != nil {
				return classify(err)
			}
			if done += n; n < len(step) {
				return vfs.ErrNoObject
			}
		}
		return nil
	})
	if err != nil {
		return &FetchError{vfs.Copy{Server: source.Server, ID: source.Right.ID}, err}
	}
	c.readBytes.Add(uint64(len(into)))
	return nil
}

// FetchError says why a copy could not be read.
type FetchError struct {
	vfs.Copy
	Err error
}

func (e *FetchError) Error() string {
	return fmt.Sprintf("object %d on server %d: %v", e.ID, e.Server, e.Err)
}

func (e *FetchError) Unwrap() error { return e.Err }

// Damaged reports whether the server answered that it cannot give the bytes.
func (e *FetchError) Damaged() bool {
	return errors.Is(e.Err, vfs.ErrNoObject) || errors.Is(e.Err, vfs.ErrChecksum) || errors.Is(e.Err, syscall.EIO)
}
