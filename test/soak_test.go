package e2e

import (
	"bytes"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/internal/testenv/libc"
	"github.com/crfs/crfs/internal/testenv/rig"
)

// soakWriter rotates checkpoints with calls that would fail, or leave wrong
// bytes, if any took effect twice, late or never.
type soakWriter struct {
	own, other string // its directory, on its own node and on the other
	random     *rand.Rand
	last       []byte
	generation int
}

func (w *soakWriter) checkpoint() error {
	w.generation++
	name := fmt.Sprint("/", w.generation)
	if err := os.Mkdir(w.own+name, 0o755); err != nil {
		return err
	}
	file, err := os.OpenFile(w.own+name+"/tmp", os.O_RDWR|os.O_CREATE|os.O_EXCL, 0o644)
	if err != nil {
		return err
	}
	w.last = nil
	for step := 0; step < 12 && err == nil; step++ {
		offset := w.random.IntN(1 << 20)
		data := testenv.Bytes(w.random.Uint64(), 1+w.random.IntN(1<<w.random.IntN(21)))
		w.last = append(w.last, make([]byte, max(0, offset+len(data)-len(w.last)))...)
		copy(w.last[offset:], data)
		if _, err = libc.Of(file).WriteAt(data, int64(offset)); err == nil && step%5 == 4 {
			w.last = slices.Clip(w.last[:offset+len(data)/2])
			err = file.Truncate(int64(len(w.last)))
		}
	}
	if err := errors.Join(err, file.Close(), os.Rename(w.own+name+"/tmp", w.own+name+"/state"), w.verify()); err != nil || w.generation == 1 {
		return err
	}
	previous := fmt.Sprint(w.own, "/", w.generation-1)
	return errors.Join(syscall.Unlink(previous+"/state"), syscall.Rmdir(previous))
}

func (w *soakWriter) verify() error {
	path := fmt.Sprint(w.other, "/", w.generation, "/state")
	got, err := os.ReadFile(path)
	if err == nil && !bytes.Equal(got, w.last) {
		return fmt.Errorf("%s holds %d bytes that are not the %d written", path, len(got), len(w.last))
	}
	return err
}

func TestSoakOfRandomKillsUnderVerifyingWriters(t *testing.T) {
	kills, random := testenv.Number(t, "CRFS_SOAK_KILLS", 200), testenv.Rand(t)
	// Unlinked files wait out the grace period, which kills this close together prolong.
	options, pidFile := rig.ServerOptions{Store: testenv.Dir(t) + "/store", Size: "1G"}, testenv.Dir(t)+"/pid"
	// A shell restarts the server. A child of this process would first have to
	// close the writers' files, which takes a server.
	options.Prefix = []string{"sh", "-c", `while :; do "$@" & echo $! >"$0.new"; mv "$0.new" "$0"; wait; done`, pidFile}
	c := newTwoNodes(t, options, "--chunk-size=256K")
	var done atomic.Bool
	var checkpoints atomic.Int64
	defer done.Store(true)
	group, failed := errgroup.WithContext(t.Context())
	var writers []*soakWriter
	for i := range 4 {
		nodes := []*rig.Mounted{c.a, c.b}
		w := &soakWriter{own: nodes[i%2].Path(fmt.Sprint(i)), other: nodes[1-i%2].Path(fmt.Sprint(i)), random: rand.New(rand.NewPCG(random.Uint64(), 0))}
		check(t, os.Mkdir(w.own, 0o755))
		writers = append(writers, w)
		group.Go(func() (err error) {
			for ; !done.Load() && err == nil; checkpoints.Add(1) {
				err = w.checkpoint()
			}
			return err
		})
	}
	for kill, killed := 0, 0; kill < kills && failed.Err() == nil; kill++ {
		if before := checkpoints.Load(); kill%4 != 3 { // the others strike during recovery and reconnection
			rig.Eventually(t, "the writers go on", func() bool { return checkpoints.Load() > before })
		}
		time.Sleep(time.Duration(random.Int64N(int64(20 * time.Millisecond))))
		rig.Eventually(t, "a new server runs", func() bool {
			text, _ := os.ReadFile(pidFile) // absent until the first has started
			pid, _ := strconv.Atoi(strings.TrimSpace(string(text)))
			if pid == 0 || pid == killed {
				return false
			}
			killed = pid
			return true
		})
		check(t, syscall.Kill(killed, syscall.SIGKILL))
	}
	done.Store(true)
	check(t, group.Wait())
	for _, w := range writers {
		check(t, w.verify())
	}
	t.Logf("%d kills, %d checkpoints verified", kills, checkpoints.Load())
	expectRingsIfUnderRun(t, c.a, c.b)
	c.a.Unmount()
	c.b.Unmount()
	c.server.Kill()
	rig.Eventually(t, "the store is free", func() bool { return rig.Run(t, "crfsd", "info", "--store", c.server.Store).Code != 6 })
	rig.Must(t, "crfsd", "check", "--store", c.server.Store)
}
