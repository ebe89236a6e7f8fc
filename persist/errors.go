package persist

import (
	"errors"
	"fmt"

	"github.com/crfs/crfs/internal/vfs"
)

// Why a medium cannot be formatted or opened. In each case it is left untouched.
// The caller adds the path and a remedy.
var (
	ErrBlank       = errors.New("the medium is blank")
	ErrForeign     = errors.New("not a crfs store")
	ErrNotBlank    = errors.New("the medium holds data")
	ErrUnsupported = errors.New("unknown format version or feature")
	ErrDamaged     = vfs.ErrStoreDamaged
	ErrTooSmall    = errors.New("too small for a store")
)

// The kinds of ErrDamaged that stop Check too.
var (
	ErrCut          = fmt.Errorf("%w: it has been cut short", ErrDamaged)
	ErrNoSuperblock = fmt.Errorf("%w: neither superblock can be read", ErrDamaged)
)

// Refusals that have no errno.
var (
	// ErrClosed refuses every call after Close.
	ErrClosed = errors.New("the store is closed")
	// ErrChanged refuses a guarded call whose file has changed.
	ErrChanged = errors.New("the file has changed")

	errSuperseded = errors.New("a later request has used the slot")
	errNoRange    = errors.New("no contiguous range is free")
	errNotMapped  = errors.New("the data is not in mapped memory")
)

// Why a tree cannot be sealed. Each comes in a *fs.PathError whose Path is
// relative to the tree.
var (
	ErrOpenForWriting = errors.New("still open for writing")
	ErrTorn           = errors.New("a write failed or its writer was lost")
	ErrWriterKilled   = errors.New("its writer was killed")
	ErrNested         = errors.New("one checkpoint cannot lie within another")
)
