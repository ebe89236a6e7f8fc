package crfsproto

import (
	"errors"
	"fmt"
	"strings"
	"syscall"
	"testing"

	"github.com/crfs/crfs/internal/rpc/xdr"
	"github.com/crfs/crfs/internal/vfs"
)

func TestErrorsCrossTheWire(t *testing.T) {
	for _, c := range []struct {
		sent  error
		errno syscall.Errno
		kind  error
		text  string
	}{
		{syscall.ENOTEMPTY, syscall.ENOTEMPTY, nil, "directory not empty"},
		{vfs.Errorf(syscall.EDQUOT, "over"), syscall.EDQUOT, nil, "over"},
		{fmt.Errorf("run 3: %w", vfs.ErrChecksum), syscall.EIO, vfs.ErrChecksum, "run 3: checksum mismatch"},
		{vfs.ErrLater, syscall.EIO, vfs.ErrLater, vfs.ErrLater.Error()},
		{syscall.ECHILD, syscall.EIO, nil, "no child processes"},
		{errors.New("two\nlines\x1b[2J"), syscall.EIO, nil, "two lines [2J"},
		{errors.New(strings.Repeat("x", 2*MaxText)), syscall.EIO, nil, strings.Repeat("x", MaxText)},
	} {
		var got Verdict
		encoded := xdr.Append(nil, &Verdict{Err: c.sent})
		if err := xdr.Decode(encoded, &got); err != nil || len(encoded) > MaxVerdictBytes {
			t.Fatalf("%v took %d bytes: %v", c.sent, len(encoded), err)
		}
		if vfs.Errno(got.Err) != c.errno || got.Err.Error() != c.text {
			t.Errorf("%v arrived as %q with %v", c.sent, got.Err, vfs.Errno(got.Err))
		}
		for _, kind := range kinds[1:] {
			if errors.Is(got.Err, kind) != errors.Is(c.kind, kind) {
				t.Errorf("%v arrived wrong as to %q", c.sent, kind)
			}
		}
	}
}

func TestPayloadsAreFoundOnlyOnceTheirLengthHasCome(t *testing.T) {
	write := xdr.Append(xdr.Append(nil, &Header{Who: vfs.Cred{Groups: []uint32{1, 2}}}), &Write{Runs: make([]vfs.Run, 3)})
	data := xdr.Append(xdr.Append(nil, &Verdict{}), &Data{Checks: make(Checks, 5)})
	inWrite := func(prefix []byte) (int, bool) { return PayloadAt(uint32(ProcWrite), prefix) }
	for _, c := range []struct {
		message []byte
		locate  func([]byte) (int, bool)
	}{{write, inWrite}, {data, DataAt}} {
		for n := range len(c.message) + 1 {
			if offset, ok := c.locate(c.message[:n]); ok != (n == len(c.message)) || ok && offset != n {
				t.Errorf("in %d of %d bytes the payload is at %d, %v", n, len(c.message), offset, ok)
			}
		}
	}
	if _, ok := DataAt(xdr.Append(nil, &Verdict{Err: vfs.Errorf(syscall.EIO, "a refusal has no payload")})); ok {
		t.Error("found a payload in a refusal")
	}
}

// A server is a peer too: no reply may crash its client.
func FuzzResults(f *testing.F) {
	results := func() []xdr.Message {
		return []xdr.Message{
			&Verdict{Err: vfs.ErrLater}, &Challenge{Root: "r"}, &Attached{Survives: "s"}, &Reclaimed{Lost: []vfs.Handle{"h"}}, &Status{},
			&Usage{}, &Entry{}, &DirPage{Entries: make([]vfs.DirEntry, 2)}, &Bytes{1}, &Names{"n"}, &Opened{}, &Lock{}, &CheckpointReply{Checkpoints: make([]vfs.Checkpoint, 1)},
			&Data{Checks: make(Checks, 2)}, &Published{Outcome: &Attr{}}, &Located{Pieces: []Piece{{Checks: make(Checks, 1)}}},
		}
	}
	for _, seed := range results() {
		f.Add(xdr.Append(nil, seed))
	}
	f.Fuzz(func(t *testing.T, encoded []byte) {
		if offset, ok := DataAt(encoded); ok && offset > len(encoded) {
			t.Errorf("a payload at %d of %d bytes", offset, len(encoded))
		}
		for i, message := range results() {
			if xdr.Decode(encoded, message) != nil {
				continue
			}
			if err := xdr.Decode(xdr.Append(nil, message), results()[i]); err != nil {
				t.Errorf("%T does not survive a second trip: %v", message, err)
			}
		}
	})
}
