package bench

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"

	"github.com/crfs/crfs/internal/sys/offheap"
)

const (
	pageBytes     = 4096
	maxWriteBytes = 4 << 20
	// periodBytes is a prime number of pages, so that a block that lands in the
	// wrong place does not match there.
	periodBytes = 8191 * pageBytes
)

// content is the incompressible bytes of a file, known for any offset.
type content struct {
	ring  []byte // one period, and its start again
	shift int64
}

func newContent() content {
	memory := make([]byte, periodBytes+maxWriteBytes+pageBytes)
	ring := memory[-offheap.Address(memory)%pageBytes:][:periodBytes+maxWriteBytes]
	_, _ = rand.NewChaCha8([32]byte{}).Read(ring[:periodBytes]) // it cannot fail
	copy(ring[periodBytes:], ring)
	return content{ring: ring}
}

// variant returns other bytes, for another round or another file.
func (c content) variant(n int) content {
	return content{ring: c.ring, shift: (c.shift*67 + int64(n+1)*1009*pageBytes) % periodBytes}
}

func (c content) at(offset int64, length int) []byte {
	return c.ring[(c.shift+offset)%periodBytes:][:length]
}

func (c content) compare(got []byte, offset int64) error {
	if !bytes.Equal(got, c.at(offset, len(got))) {
		return fmt.Errorf("the %d bytes at offset %d are not those written", len(got), offset)
	}
	return nil
}

// verify reads a file back, and requires exactly sizeBytes of want.
func (t Target) verify(path string, want content, sizeBytes int64) (err error) {
	if t.Discards {
		return nil
	}
	f, err := t.open(path, os.O_RDONLY)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, f.Close()) }()
	buffer := make([]byte, min(1<<20, sizeBytes+1))
	for offset := int64(0); ; {
		n, err := f.ReadAt(buffer, offset)
		if wrong := want.compare(buffer[:n], offset); wrong != nil {
			return fmt.Errorf("%s: %w", path, wrong)
		}
		switch offset += int64(n); {
		case err == nil:
		case !errors.Is(err, io.EOF):
			return err
		case offset != sizeBytes:
			return fmt.Errorf("%s holds %d bytes, not the %d written", path, offset, sizeBytes)
		default:
			return nil
		}
	}
}
