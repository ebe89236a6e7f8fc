package persist

import (
	"encoding/binary"
	"fmt"

	"github.com/crfs/crfs/internal/store/medium"
)

// lookAheadBytes is how far past a bad frame recovery looks for a good one
// when it has the mark. Damage that reaches further lies before the mark.
const lookAheadBytes = 4 * markEveryBytes

// recovery rebuilds the state from the snapshot and the journal. It writes
// nothing.
type recovery struct {
	medium medium.Medium
	twins  twins
	state  *state
	// salvage, if set, is told of damage, and recovery goes on past it.
	salvage *salvage

	snapshotZones []Range
	lastFrame     Range // in journal positions
	sequence      uint64

	window     []byte // of the journal
	windowFrom int64
}

func recoverStore(m medium.Medium, s *salvage) (*recovery, error) {
	if align := m.Info().Align; align > blockBytes {
		return nil, fmt.Errorf("the medium writes in units of %d bytes, and the most is %d", align, blockBytes)
	}
	t, err := readSuperblocks(m)
	if err != nil {
		return nil, err
	}
	r := &recovery{medium: m, twins: t, state: newState(t.Layout), salvage: s, sequence: t.Snapshot.Sequence}
	if err := r.loadSnapshot(); err != nil {
		return nil, err
	}
	if err := r.replay(); err != nil {
		return nil, err
	}
	for _, e := range r.state.exports {
		if s == nil && !hasRoot(r.state, e) { // a salvage reports it by its path
			return nil, r.damaged("export %q has no top directory", e.name)
		}
	}
	return r, nil
}

// damaged returns the error for damage, or nil if recovery should go on.
func (r *recovery) damaged(format string, args ...any) error {
	problem := fmt.Sprintf(format, args...)
	if r.salvage == nil {
		return fmt.Errorf("%w: %s", ErrDamaged, problem)
	}
	r.salvage.lost(r.state, problem)
	return nil
}

func (r *recovery) applyAll(encoded []byte) error {
	defer r.state.sweep(&walk{})
	if r.salvage != nil {
		return decodeOps(encoded, func(o *op) error { r.salvage.apply(r.state, o); return nil })
	}
	return decodeOps(encoded, r.state.apply)
}

func (r *recovery) replay() error {
	r.lastFrame.Offset = r.twins.Snapshot.Position
	marked, hasMark := readMark(r.medium, r.twins.Salt)
	for {
		// The next frame is at the next line, or at the next block if a disk
		// wrote it. One further on shows that a durable frame is gone.
		from := r.lastFrame.End()
		limit := r.twins.Snapshot.Position + r.twins.Layout.JournalBytes
		if hasMark && marked <= r.sequence {
			limit = min(limit, from+lookAheadBytes)
		}
		h, payload, err := r.findFrame(from, limit)
		if err != nil {
			return r.damaged("the journal cannot be read: %v", err)
		}
		if payload == nil {
			break
		}
		r.lastFrame = span(h.position, roundUp(frameHeaderBytes+h.length, lineBytes))
		if err := r.replayFrame(h, payload); err != nil {
			return err
		}
	}
	if last := r.sequence; marked > last {
		r.sequence = marked
		return r.damaged("journal records %d to %d are lost", last+1, marked)
	}
	return nil
}

func (r *recovery) replayFrame(h frameHeader, payload []byte) error {
	if h.sequence > r.sequence+1 {
		if err := r.damaged("journal records %d to %d are lost", r.sequence+1, h.sequence-1); err != nil {
			return err
		}
	}
	for sequence := h.sequence; len(payload) > 0; sequence++ {
		if len(payload) < 4 || int64(binary.LittleEndian.Uint32(payload)) > int64(len(payload)-4) {
			return r.damaged("journal record %d overruns its frame", sequence)
		}
		end := 4 + binary.LittleEndian.Uint32(payload)
		if sequence > r.sequence { // or else the snapshot has it
			r.sequence = sequence
			if err := r.applyAll(payload[4:end]); err != nil {
				if err := r.damaged("journal record %d: %v", sequence, err); err != nil {
					return err
				}
			}
		}
		payload = payload[end:]
	}
	return nil
}

// findFrame returns the first whole frame that starts from a position up to a
// limit. The payload is nil if there is none.
func (r *recovery) findFrame(from, limit int64) (frameHeader, []byte, error) {
	for position := from; position < limit; position += lineBytes {
		p, err := r.readJournal(position, frameHeaderBytes)
		if err != nil {
			return frameHeader{}, nil, err
		}
		h := peekFrame(p)
		if h.position != position || h.length == 0 || h.length > r.twins.Layout.JournalBytes-frameHeaderBytes {
			continue
		}
		if p, err = r.readJournal(position, frameHeaderBytes+h.length); err != nil {
			return frameHeader{}, nil, err
		}
		if _, payload, ok := decodeFrame(p, r.twins.Salt, journalFrame); ok {
			return h, payload, nil
		}
	}
	return frameHeader{}, nil, nil
}

// readJournal returns bytes of the ring that are valid until the next call.
func (r *recovery) readJournal(position, length int64) ([]byte, error) {
	if position < r.windowFrom || position+length > r.windowFrom+int64(len(r.window)) {
		ringBytes := r.twins.Layout.JournalBytes
		r.windowFrom = position &^ (blockBytes - 1)
		want := max(roundUp(position+length-r.windowFrom, blockBytes), min(ringBytes, 1<<20))
		if int64(cap(r.window)) < want {
			r.window = make([]byte, want)
		}
		r.window = r.window[:want]
		for done := int64(0); done < want; {
			offset := (r.windowFrom + done) % ringBytes
			part := r.window[done:min(want, done+ringBytes-offset)]
			if err := r.read(part, journalStart+offset); err != nil {
				return nil, err
			}
			done += int64(len(part))
		}
	}
	return r.window[position-r.windowFrom:][:length], nil
}

// read fills p. In a salvage, blocks that cannot be read are zeros, which fail
// their checksums.
func (r *recovery) read(p []byte, offset int64) error {
	if r.salvage == nil {
		return r.medium.ReadAt(p, offset)
	}
	readAround(r.medium, p, offset)
	return nil
}

// readAround fills p, with zeros for the blocks that cannot be read, and
// returns their offsets.
func readAround(m medium.Medium, p []byte, offset int64) (bad []int64) {
	if m.ReadAt(p, offset) == nil {
		return nil
	}
	for done := 0; done < len(p); done += blockBytes {
		if block := p[done:min(len(p), done+blockBytes)]; m.ReadAt(block, offset+int64(done)) != nil {
			clear(block)
			bad = append(bad, offset+int64(done))
		}
	}
	return bad
}

// secure makes durable what recovery relied on. A process that was killed
// leaves writes that can be read, but that a power cut would still take.
func (r *recovery) secure() error {
	if r.medium.Memory() != nil {
		ringBytes := r.twins.Layout.JournalBytes
		frame := span(r.lastFrame.Offset%ringBytes, r.lastFrame.Length)
		wrapped := span(frame.Offset-ringBytes, frame.Length)
		for _, part := range []Range{overlap(frame, span(0, ringBytes)), overlap(wrapped, span(0, ringBytes))} {
			if err := r.medium.WriteBack(journalStart+part.Offset, part.Length); err != nil {
				return err
			}
		}
		if err := r.medium.WriteBack(medium.LabelBytes, journalStart-medium.LabelBytes); err != nil {
			return err
		}
	}
	if err := r.medium.Fence(); err != nil || !r.twins.differ {
		return err
	}
	return writeSuperblocks(r.medium, r.twins.encode(), 1-r.twins.holder)
}

// LastRecord returns the number of the last record that a medium holds with no
// gap before it. It reads only the roots.
func LastRecord(m medium.Medium) (uint64, error) {
	t, err := readSuperblocks(m)
	if err != nil {
		return 0, err
	}
	r, last := &recovery{medium: m, twins: t}, t.Snapshot.Sequence
	for from := t.Snapshot.Position; ; {
		h, payload, err := r.findFrame(from, from+blockBytes)
		if err != nil || payload == nil || h.sequence > last+1 {
			return last, err
		}
		from, last = h.position+roundUp(frameHeaderBytes+h.length, lineBytes), max(last, h.sequence+uint64(h.link)-1)
	}
}
