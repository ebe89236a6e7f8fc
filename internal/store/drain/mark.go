package drain

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"

	"github.com/crfs/crfs/internal/vfs"
)

// markKey tells a drain from the empty directory that it is mounted on, and
// from another at the same location. Any content will do.
const markKey = "crfs-drain"

// ErrUnmarked means that a drain that has been used looks as if it had not.
var ErrUnmarked = errors.New("the file " + markKey + " is missing; mount the drain, or if it was emptied on purpose, create that file")

// Mark returns what identifies the drain, which is empty until it is claimed.
func (d *Drain) Mark(ctx context.Context) (string, error) {
	content, err := d.getSmall(ctx, markKey)
	if errors.Is(err, errNoObject) {
		return "", nil
	}
	return markOf(content), err
}

// Claim gives the drain a new mark. It comes before the first Write.
func (d *Drain) Claim(ctx context.Context) (string, error) {
	content := []byte(rand.Text() + "\n")
	return markOf(content), d.putSmall(ctx, markKey, content)
}

func markOf(content []byte) string { return fmt.Sprintf("%08x", vfs.Sum(content)) }

// explainMissing says why an object of a copy is not there.
func (d *Drain) explainMissing(ctx context.Context, key string) error {
	switch mark, err := d.Mark(ctx); {
	case err != nil:
		return err
	case mark == "":
		return ErrUnmarked
	}
	return fmt.Errorf("%s is missing: %w", key, ErrNoCopy)
}
