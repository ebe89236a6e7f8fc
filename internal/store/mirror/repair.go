package mirror

import (
	"bytes"
	"errors"
	"fmt"

	"github.com/crfs/crfs/internal/store/medium"
)

// Repair implements [medium.Repairer]. It writes only this copy, so the good
// one is never at risk.
func (p *Primary) Repair(offset, length int64, valid func(other []byte) bool) error {
	if err := p.info.CheckRange(offset, length); err != nil {
		return err
	}
	p.mu.Lock()
	out := p.out
	p.mu.Unlock()
	if out == nil {
		return errors.New("the mirror is not connected")
	}
	units := p.info.Units(offset, length)
	other := make([]byte, units.Length)
	if err := out.read(other, units.Offset); err != nil {
		return fmt.Errorf("read the mirror's copy: %w", err)
	}
	good := other[offset-units.Offset:][:length]
	if !valid(good) {
		return errors.New("the mirror's copy is damaged too")
	}
	err := p.hold(units, func() error { return p.rewrite(units, other, offset, good) })
	if err == nil {
		p.copy.counts.repairs.Add(1)
	}
	return err
}

func (p *Primary) rewrite(units medium.Range, other []byte, offset int64, good []byte) error {
	// Nobody has vouched for the mirror's bytes around the good ones, so they
	// serve only if this copy's cannot be read at all.
	repaired := make([]byte, units.Length)
	if p.local.ReadAt(repaired, units.Offset) != nil {
		repaired = other
	}
	copy(repaired[offset-units.Offset:], good)
	if err := p.local.WriteAt(repaired, units.Offset); err != nil {
		return err
	}
	return p.local.Fence()
}

// RepairOther implements [medium.Paired]. It leaves the mirror's bytes around the
// good ones, since nobody has vouched for this copy's.
func (p *Primary) RepairOther(good []byte, offset int64) (repaired bool, err error) {
	p.mu.Lock()
	out, current := p.out, p.current
	p.mu.Unlock()
	if out == nil || !current {
		return false, nil
	}
	units := p.info.Units(offset, int64(len(good)))
	other := make([]byte, units.Length)
	within := other[offset-units.Offset:][:len(good)]
	if err := out.read(other, units.Offset); err != nil || bytes.Equal(within, good) {
		return false, err
	}
	err = p.hold(units, func() error {
		if err := out.read(other, units.Offset); err != nil { // a neighbour may have been written since
			return err
		}
		copy(within, good)
		sent, err := out.send(nil, other, units.Offset, true)
		if err != nil {
			return err
		}
		return out.flush(sent)
	})
	if err == nil {
		p.copy.counts.repairs.Add(1)
	}
	return err == nil, err
}
