package persist

import (
	"bytes"
	"errors"
	"fmt"

	"github.com/crfs/crfs/internal/store/medium"
)

// Medium is the file or device that holds a store. Close it after the store.
type Medium = medium.Medium

// Range is some bytes of the medium.
type Range = medium.Range

func span(offset, length int64) Range { return medium.Span(offset, length) }

// Why [OpenMedium] refuses a path.
var (
	ErrInUse    = medium.ErrInUse
	ErrMirrored = errors.New("the store is or was one of a mirrored pair, so only crfsd can serve it")
)

// OpenMedium opens and locks a file, a block device or a devdax device, for
// [Format], [Open], [Inspect] or [Check]. If sizeBytes is not zero, a missing
// file is created with that size. What exists keeps its size and its contents.
func OpenMedium(path string, sizeBytes int64) (Medium, error) {
	device, err := medium.Open(path, medium.Options{SizeBytes: sizeBytes})
	if err != nil {
		return nil, err
	}
	// Even Open writes, and would make the two copies of a pair differ unseen.
	label := make([]byte, min(medium.LabelBytes, device.Info().SizeBytes))
	if err = device.ReadAt(label, 0); err == nil && bytes.Contains(label, []byte(medium.LabelMagic)) {
		err = fmt.Errorf("%s: %w", path, ErrMirrored)
	}
	if err != nil {
		return nil, errors.Join(err, device.Close())
	}
	return device, nil
}
