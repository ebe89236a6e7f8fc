package mirror

import (
	"strings"
	"testing"
	"time"

	"github.com/crfs/crfs/internal/store/medium"
	"github.com/crfs/crfs/internal/store/medium/sim"
)

func (h *host) restartWithKey(key string) {
	h.key = key
	h.powerCycle(func(m *sim.Medium) *sim.Medium { return m.Crash(nil) })
}

func TestAPairProvesItsKey(t *testing.T) {
	t.Parallel()
	first, second := newPair(t, setups[0].patient())
	expect := func(what, refusal string) {
		t.Helper()
		out, err := first.copy.connect(t.Context(), time.Minute, medium.FirstFormat)
		if err == nil {
			err = out.mark(Stale)
			check(t, out.conn.Close())
		}
		if (err == nil) != (refusal == "") || err != nil && !strings.Contains(err.Error(), refusal) {
			t.Fatalf("%s: got %v, want %q", what, err, refusal)
		}
	}
	first.restartWithKey("one")
	second.old.Store(true)
	expect("a mirror of the first release", "")
	second.old.Store(false)
	expect("a mirror that has yet to get the key", "")
	second.restartWithKey("another")
	expect("a mirror with another key", "different cluster keys")
	second.restartWithKey("one")
	first.restartWithKey("")
	first.old.Store(true)
	expect("a primary of the first release", "")
	first.old.Store(false)
	first.restartWithKey("one")
	expect("the same key", "")

	first.restartWithKey("one")
	second.restartWithKey("")
	expect("a mirror that no longer has the key", "which it did before")
	second.old.Store(true)
	expect("a mirror that now claims to be of the first release", "which it did before")
	second.old.Store(false)
	second.restartWithKey("one")
	first.restartWithKey("")
	expect("a primary that no longer has the key", "which it did before")
	second.restartWithKey("")
	expect("the key taken from both", "")

	first.restartWithKey("one")
	first.peer.Store(first)
	expect("its own answer", "this very copy")
}
