package mirror

import (
	"compress/gzip"
	"errors"
	"io"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/crfs/crfs/internal/rpc/oncrpc"
	"github.com/crfs/crfs/internal/store/medium"
	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/internal/testenv/rig"
	"github.com/crfs/crfs/persist"
)

// firstRelease is a server that has not heard of formats.
type firstRelease struct{ oncrpc.Handler }

func (f firstRelease) Serve(req *oncrpc.Request) {
	if req.Number >= procFormat {
		_ = req.Refuse(oncrpc.Refusal{Code: oncrpc.ProcedureUnavailable})
		return
	}
	f.Handler.Serve(req)
}

func loadFormatOne(t *testing.T, m medium.Medium) {
	file, err := os.Open("../../../persist/testdata/format1.img.gz")
	check(t, err)
	unzipper, err := gzip.NewReader(file)
	check(t, err)
	image, err := io.ReadAll(unzipper)
	check(t, errors.Join(err, file.Close(), commit(m, image[medium.LabelBytes:], medium.LabelBytes)))
}

func TestAPairMigratesOnceBothServersAreNew(t *testing.T) {
	t.Parallel()
	first, second := newPair(t, setups[0])
	second.old.Store(true)
	loadFormatOne(t, first.medium)
	p, store := first.openStore()
	defer func() { _, _ = p.Close(), store.Close() }() // the store loses its medium
	awaitState(t, p, InStep)
	check(t, saveCheckpoint(store, 1))
	if p.RaiseFormat(medium.NewestFormat) || store.Info().Version != 1 {
		t.Fatal("the format rose beside a mirror of the first release")
	}

	var auditing sync.Mutex
	rng, formats := testenv.Rand(t), map[uint32]int{}
	for _, h := range []*host{first, second} {
		h.medium.OnFence(func(int) bool {
			auditing.Lock()
			defer auditing.Unlock()
			for range 4 {
				image := h.medium.Crash(rng)
				info, err := persist.Inspect(image)
				if err := errors.Join(err, promoteImage(image, 1), image.Close()); err != nil {
					t.Error(err)
				}
				formats[info.Version]++
			}
			return true
		})
	}
	reconnect := func(old bool) {
		second.old.Store(old)
		first.unplug()
		first.cut.Store(false)
	}
	reconnect(false)
	rig.Eventually(t, "the store has migrated", func() bool { return store.Info().Version == 2 })
	for _, h := range []*host{first, second} {
		h.medium.OnFence(nil)
		if info, err := persist.Inspect(h.medium.Crash(nil)); err != nil || info.Version != 2 {
			t.Errorf("a copy durably has format %d: %v", info.Version, err)
		}
	}
	auditing.Lock()
	defer auditing.Unlock()
	if formats[1] == 0 || formats[2] == 0 {
		t.Errorf("the crashes left formats %v", formats)
	}

	reconnect(true)
	if _, err := first.copy.connect(t.Context(), time.Minute, p.format.Load()); err == nil || !strings.Contains(err.Error(), "upgrade its crfsd") {
		t.Errorf("going back to a mirror of the first release gave %v", err)
	}
}
