package stack

import (
	"errors"
	"fmt"
	"os"

	"github.com/crfs/crfs/internal/cli/size"
	"github.com/crfs/crfs/internal/store/medium"
	"github.com/crfs/crfs/persist"
)

// openMedium opens the medium at path, and creates a missing file if a size is given.
func openMedium(path string, wanted size.Bytes) (*medium.Device, error) {
	device, err := medium.Open(path, medium.Options{SizeBytes: int64(wanted)})
	if err != nil {
		return nil, err
	}
	if info := device.Info(); wanted&^4095 > size.Bytes(info.SizeBytes) {
		return nil, errors.Join(fmt.Errorf("%s holds %v and cannot grow to %v by itself; give a smaller --size or none, or run 'crfsd grow'", path, size.Bytes(info.SizeBytes), wanted), device.Close())
	}
	return device, nil
}

// abandon closes a medium, and removes it if it was only just created.
func abandon(device *medium.Device) error {
	if info := device.Info(); info.Created {
		return errors.Join(os.Remove(info.Path), device.Close())
	}
	return device.Close()
}

// openOrFormat opens the store on m. With mayFormat it first formats a blank medium.
func openOrFormat(m medium.Medium, mayFormat bool, options persist.Options, accept func(persist.Info) error) (*persist.Store, error) {
	store, err := persist.OpenIf(m, options, accept)
	if errors.Is(err, persist.ErrBlank) && mayFormat {
		if err = persist.Format(m, persist.FormatOptions{}); err == nil {
			store, err = persist.OpenIf(m, options, accept)
		}
	}
	return store, Explain(m.Info().Path, err)
}

// Format makes an empty store. Only with force does it destroy what is there.
func Format(path string, wanted size.Bytes, force bool) error {
	device, err := openMedium(path, wanted)
	if err != nil {
		return err
	}
	if err := persist.Format(device, persist.FormatOptions{Force: force}); err != nil {
		return errors.Join(Explain(path, err), abandon(device))
	}
	return device.Close()
}

// Explain adds the store's path and a remedy to an error of package persist.
func Explain(path string, err error) error {
	if err == nil {
		return nil
	}
	for _, known := range []struct {
		cause  error
		remedy string
	}{
		{persist.ErrBlank, "give --size to format it"},
		{persist.ErrForeign, "check the path, or destroy its contents with 'crfsd format --force'"},
		{persist.ErrNotBlank, "check the path, or destroy its contents with 'crfsd format --force'"},
		{persist.ErrUnsupported, "use the newer crfs that wrote it"},
		{persist.ErrCut, "extend it to its old size, as with truncate -s, and then check it"},
		{persist.ErrNoSuperblock, "it cannot be repaired, so use its mirror, or give a new store its --drain"},
		{persist.ErrDamaged, "run 'crfsd check' on it"},
		{persist.ErrTooSmall, "give a larger --size"},
	} {
		if errors.Is(err, known.cause) {
			return fmt.Errorf("%s: %w; %s", path, err, known.remedy)
		}
	}
	return fmt.Errorf("%s: %w", path, err)
}

// Discard gives a store's space back: it removes a file, and empties a device.
func Discard(path string) error {
	if info, err := os.Lstat(path); err == nil && info.Mode().IsRegular() {
		return os.Remove(path)
	}
	return Format(path, 0, true)
}
