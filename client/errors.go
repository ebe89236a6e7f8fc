package client

import (
	"github.com/crfs/crfs/internal/mount/catalog"
	"github.com/crfs/crfs/internal/vfs"
)

// Failures of any call to a server. Test for these and the rest with errors.Is.
var (
	// ErrUnreachable means that no server answered within [Options].Timeout. A
	// change may or may not have been made.
	ErrUnreachable = vfs.ErrUnreachable
	// ErrSessionLost means that the server gave this client up for dead. Files
	// that were locked or open for writing must be opened again.
	ErrSessionLost = vfs.ErrSessionLost
)

// Failures of checkpoint calls. A source that has no checkpoints gives
// errors.ErrUnsupported.
var (
	// ErrNotCommitted means that the directory is not a checkpoint.
	ErrNotCommitted = catalog.ErrNotCommitted
	// ErrDamaged means that the checkpoint has lost data. It equals [ErrAllDamaged].
	ErrDamaged = catalog.ErrDamaged
	// ErrStillOpen refuses a commit while a file is open for writing.
	ErrStillOpen error = vfs.ErrStillOpen
	// ErrIncomplete refuses a commit of a file that lost a write or its writer.
	ErrIncomplete error = vfs.ErrNotWhole
	// ErrNoDrain means that the server copies checkpoints nowhere.
	ErrNoDrain = catalog.ErrNoDrain
	// ErrDrainUnreachable means that the answer lies in a drain that cannot be read.
	ErrDrainUnreachable error = vfs.ErrDrainAway
)
