package failover

import (
	"errors"
	"fmt"

	"github.com/crfs/crfs/internal/store/medium"
	"github.com/crfs/crfs/internal/store/mirror"
)

// promoted returns the label of a mirror that an operator makes the primary.
func promoted(label mirror.Label, force bool) (mirror.Label, error) {
	switch {
	case label.Pair.IsZero():
		return label, errors.New("this copy is not the mirror of any store")
	case force:
	case label.Role == mirror.Leading:
		return label, errors.New("this copy is the primary's already")
	case label.Role != mirror.Current:
		return label, errors.New("this copy is stale, so promoting it loses data: bring the primary back, or add --force")
	case label.Arbitrated:
		return label, errors.New("only etcd knows whether this copy is current: serve it with --etcd, or add --force")
	}
	label.Role, label.Mirror, label.Arbitrated = mirror.Leading, mirror.ID{}, false
	label.Epoch++
	return label, nil
}

// Promote is [Node.Promote] for a copy whose server is stopped.
func Promote(m medium.Medium, force bool) error {
	label, err := mirror.ReadLabel(m)
	if errors.Is(err, mirror.ErrLabelDamaged) && force {
		label, err = mirror.Label{Node: mirror.NewID(), Pair: mirror.NewID(), SizeBytes: m.Info().SizeBytes}, nil
	}
	if err == nil {
		label, err = promoted(label, force)
	}
	if err != nil {
		return err
	}
	return mirror.WriteLabel(m, label)
}

// Detach is [Node.Detach] for a copy whose server is stopped.
func Detach(m medium.Medium) error {
	label, err := mirror.ReadLabel(m)
	switch {
	case err != nil || label.Degraded():
		return err
	case label.Role != mirror.Leading:
		return fmt.Errorf("%s is not a primary's copy, so it has no mirror to detach", m.Info().Path)
	case label.Arbitrated:
		return errors.New("etcd might still promote the mirror: serve this copy with --etcd, which detaches a lost mirror by itself, or run `crfsd promote --force`")
	}
	label.Mirror = mirror.ID{}
	return mirror.WriteLabel(m, label)
}

// Demote gives up what a stopped server's copy holds, so that the next primary
// to call may overwrite it.
func Demote(m medium.Medium) error {
	return mirror.WriteLabel(m, mirror.Label{Role: mirror.Stale, Node: mirror.NewID()})
}
