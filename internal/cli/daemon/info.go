package daemon

import (
	"context"
	"errors"
	"fmt"

	"github.com/crfs/crfs/internal/cli/stack"
	"github.com/crfs/crfs/internal/store/medium"
	"github.com/crfs/crfs/internal/store/mirror"
	"github.com/crfs/crfs/persist"
)

// Described is a store, the medium beneath it, and its part in a pair.
type Described struct {
	Store  persist.Info
	Medium medium.Info
	Mirror string
}

// Describe reads the store at path, or asks the server that has it open.
func Describe(ctx context.Context, path string) (Described, error) {
	device, openErr := medium.Open(path, medium.Options{ReadOnly: true})
	if openErr == nil {
		described, err := describe(device, persist.Inspect)
		return described, errors.Join(stack.Explain(path, err), device.Close())
	}
	if !errors.Is(openErr, medium.ErrInUse) {
		return Described{}, openErr
	}
	ctx, cancel := context.WithTimeout(ctx, statusTimeout)
	defer cancel()
	described, err := call(ctx, path, infoCommand, true)
	if errors.Is(err, notRunning{path}) {
		err = openErr
	}
	return described, err
}

func describe(m medium.Medium, inspect func(medium.Medium) (persist.Info, error)) (Described, error) {
	store, err := inspect(m)
	if err != nil {
		return Described{}, err
	}
	label, err := mirror.ReadLabel(m)
	return Described{store, m.Info(), label.String()}, err
}

func (d *Daemon) describe() (Described, error) {
	opened, release := d.stack.Hold()
	defer release()
	if opened == nil { // a standby's copy changes under a reader
		return Described{}, fmt.Errorf("%s is %w, a crfsd that is starting or is the standby of a pair; ask the primary, or run 'crfsd status'", d.config.Store, medium.ErrInUse)
	}
	return describe(d.stack.Device, func(medium.Medium) (persist.Info, error) { return opened.Store.Info(), nil })
}
