package stack

import (
	"errors"
	"os"
	"strings"
	"testing"

	"github.com/crfs/crfs/internal/store/medium"
	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/persist"
)

func TestAFailedCheckDoesNotAdviseACheck(t *testing.T) {
	for remedy, harm := range map[string]func(*os.File) error{
		"extend it": func(store *os.File) error { return store.Truncate(4 << 20) },
		"cannot be repaired": func(store *os.File) error {
			_, first := store.WriteAt([]byte("rot"), 8<<10+1000)
			_, second := store.WriteAt([]byte("rot"), 60<<10+1000)
			return errors.Join(first, second)
		},
	} {
		path := testenv.TmpfsDir(t) + "/store"
		formatErr := Format(path, 8<<20, false)
		store, err := os.OpenFile(path, os.O_WRONLY, 0)
		if err := errors.Join(formatErr, err, harm(store), store.Close()); err != nil {
			t.Fatal(err)
		}
		device, err := medium.Open(path, medium.Options{ReadOnly: true})
		if err != nil {
			t.Fatal(err)
		}
		_, err = persist.Check(device, false)
		err = errors.Join(Explain(path, err), device.Close())
		if !errors.Is(err, persist.ErrDamaged) || !strings.Contains(err.Error(), remedy) || strings.Contains(err.Error(), "crfsd check") {
			t.Errorf("got %v, want the remedy %q", err, remedy)
		}
	}
}
