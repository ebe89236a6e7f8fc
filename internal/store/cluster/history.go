package cluster

import (
	"encoding/binary"
	"fmt"
	"math/rand/v2"
	"slices"

	"github.com/crfs/crfs/internal/rpc/crfsproto"
)

const historyNote = "history"

// beginTerm records where the last term ended, and draws a new one.
func (c *Cluster) beginTerm() error {
	var terms [crfsproto.MaxTerms]crfsproto.Point // of one size, so that a full store takes it
	note, err := c.notes.Note(c.notes.Root(), historyNote)
	if err == nil && note != nil {
		_, err = binary.Decode(note, binary.LittleEndian, terms[:])
	}
	if err != nil {
		return fmt.Errorf("read the name server's history: %w", err)
	}
	terms[0].Record = c.placement.Durable()
	copy(terms[1:], terms[:])
	terms[0] = crfsproto.Point{Term: rand.Uint64() | 1}
	note, _ = binary.Append(nil, binary.LittleEndian, terms[:]) // it cannot fail
	if err := c.notes.SetNote(c.notes.Root(), historyNote, note); err != nil {
		return fmt.Errorf("record the name server's history: %w", err)
	}
	c.terms = slices.DeleteFunc(terms[:], func(p crfsproto.Point) bool { return p.Term == 0 })
	return nil
}

func (c *Cluster) history() crfsproto.History {
	history := slices.Clone(c.terms)
	history[0].Record = c.placement.Durable()
	return history
}
