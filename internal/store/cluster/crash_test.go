package cluster_test

import (
	"bytes"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"path"
	"slices"
	"strings"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/crfs/crfs/internal/rpc/crfsproto"
	"github.com/crfs/crfs/internal/rpc/oncrpc"
	"github.com/crfs/crfs/internal/rpc/xdr"
	"github.com/crfs/crfs/internal/store/cluster"
	"github.com/crfs/crfs/internal/store/medium/sim"
	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/internal/vfs"
	"github.com/crfs/crfs/persist"
)

const (
	// Files have data only in a window, whose start stays on the name server.
	windowStart, windowBytes = large - 2000, 16_000
	crashServers, crashFiles = 3, 4
	cutsPerSeed              = 40
	// settleSeconds outlasts a grant and a pause between rounds of rewriting.
	settleSeconds = 40
)

// tree is the windows of the files in "live" and "snapshot" by their paths, and those directories.
type tree map[string][]byte

// crasher runs a workload, and cuts the power to some of the servers at a fence of
// any one. The others run on, with all that they remember.
type crasher struct {
	*world
	rng      *rand.Rand
	promised []tree // the last acknowledged as durable, and what may have followed it
	done     map[string]int
	unfenced func(*host) bool // whose fences do nothing

	// The world's mutex guards these.
	tears  *rand.Rand
	fences int // to go until the next cut; 0 if none is due
	cuts   int
	sets   map[string]int // how many cuts hit which kinds of server
}

func newCrasher(t *testing.T, seed uint64, done map[string]int) *crasher {
	c := &crasher{
		world: newWorld(t, []sim.Flavour{sim.Disk, sim.Pmem}[seed%2]), done: done, sets: map[string]int{},
		rng: rand.New(rand.NewPCG(seed, 0)), tears: rand.New(rand.NewPCG(seed, 1)), promised: []tree{{"live": nil}},
	}
	c.keepsData, c.onFence, c.copies = seed%8 >= 6, c.fence, 1+int(seed%3)/2
	ok(t, c.start(c.name))
	ok(t, second(c.name.fs.Make(root, c.name.fs.Root(), "live", vfs.Spec{Mode: syscall.S_IFDIR | 0o755})))
	return c
}

func (c *crasher) fence(h *host) (keep bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.fences == 1 {
		running := slices.DeleteFunc(slices.Clone(c.hosts), func(h *host) bool { return !h.runs() })
		var victims []*host
		for i, subset := 0, 1+c.tears.IntN(max(1, 1<<len(running)-1)); i < len(running); i++ {
			if subset>>i&1 != 0 {
				victims = append(victims, running[i])
			}
		}
		c.cuts++
		c.sets[describeCut(slices.Contains(victims, c.name), len(victims))]++
		cut(c.tears, victims...)
	}
	c.fences = max(0, c.fences-1)
	return c.unfenced == nil || !c.unfenced(h)
}

func describeCut(name bool, servers int) string {
	if name {
		return fmt.Sprintf("cut of the name server and %d others", servers-1)
	}
	return fmt.Sprintf("cut of %d data servers", servers)
}

// arm has a cut come within so many fences, or with 0 none. It returns the cuts so far.
func (c *crasher) arm(fences int) (cuts int) {
	if fences > 0 {
		fences = 1 + c.rng.IntN(fences)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.fences = fences
	return c.cuts
}

func (c *crasher) armed() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.fences > 0
}

// run returns the first promise that a cut broke.
func (c *crasher) run() error {
	defer c.arm(0)
	for c.arm(0) < cutsPerSeed {
		if err := c.recover(); err != nil {
			return err
		}
		if c.arm(24); c.rng.IntN(2) == 0 { // a retired server's successor joins
			_ = c.restartOnce() // a cut may end it, and recover tries again
		}
		for after := c.rng.IntN(3); c.name.runs() && (c.armed() || after > 0); {
			if !c.armed() {
				after--
			}
			if err := c.step(); err != nil {
				return err
			}
		}
		if c.rng.IntN(4) == 0 { // and again, during recovery and what follows it
			c.arm(12)
			_ = c.restartOnce() // a cut may end it, and recover tries again
			synctest.Wait()
		}
	}
	if err := c.recover(); err != nil {
		return err
	}
	return c.removeAll()
}

// restartOnce starts the servers that are off, and adds one if there are too few.
func (c *crasher) restartOnce() (failure error) {
	if len(c.hosts) <= crashServers {
		c.done["join"]++
		c.newHost(fmt.Sprint("data", c.done["join"]))
	}
	for _, h := range slices.Clone(c.hosts) {
		if h.runs() {
			continue
		}
		c.tally(h)
		if err := c.start(h); errors.Is(err, crfsproto.ErrRetired) {
			c.discard(h)
		} else if err != nil {
			failure = fmt.Errorf("start %s: %w", h.address, err)
		}
	}
	return failure
}

// tally counts what a name server has done in the background.
func (c *crasher) tally(h *host) {
	if h.boot != nil && h.cluster != nil {
		stats, moves := h.store.Stats(), h.cluster.Stats()
		c.done["metadata snapshot"] += int(stats.Snapshots)
		c.done["rewritten byte"] += int(stats.CompactedBytes)
		c.done["moved byte"] += int(moves.MovedBytes)
		c.done["deleted object"] += int(moves.DeletedObjects)
	}
}

// restart brings back every server, and waits until extents and objects agree.
func (c *crasher) restart() (err error) {
	if err := c.restartOnce(); err != nil {
		return err
	}
	for range settleSeconds {
		synctest.Wait()
		if err = c.settled(); err == nil {
			break
		}
		time.Sleep(time.Second)
	}
	servers := c.name.cluster.Servers()
	for _, h := range slices.Clone(c.hosts[1:]) {
		if servers[h.data.ID()-1].State == cluster.Retired {
			c.discard(h)
		}
	}
	return err
}

func (c *crasher) settled() error {
	for _, s := range c.name.cluster.Servers() {
		if s.State != cluster.Active && s.State != cluster.Retired || s.Problem != "" {
			return fmt.Errorf("server %d is %s: %s", s.ID, s.State, s.Problem)
		}
	}
	if short := c.name.cluster.Stats(); short.ShortFiles > short.DegradedFiles {
		return fmt.Errorf("%d files are short of copies", short.ShortFiles)
	}
	for _, a := range c.name.cluster.Check() {
		if a.Missing+a.Unused > 0 || a.Error != "" {
			return fmt.Errorf("extents and objects disagree: %+v", a)
		}
	}
	return nil
}

// recover restarts the cluster and reads everything, which must be as promised.
func (c *crasher) recover() error {
	if err := c.restart(); err != nil {
		return err
	}
	fs, found := c.name.fs, tree{}
	for _, dir := range []string{"live", "snapshot"} {
		h, err := c.resolve(dir)
		if errors.Is(err, syscall.ENOENT) {
			continue
		}
		page, err := fs.ReadDir(root, h, 0, 100)
		if found[dir] = nil; err != nil {
			return err
		}
		for _, entry := range page.Entries {
			if name := path.Join(dir, entry.Name); !vfs.IsDots(entry.Name) {
				if found[name], err = c.readWindow(name); err != nil {
					return fmt.Errorf("read %s: %w", name, err)
				}
			}
		}
	}
	if !slices.ContainsFunc(c.promised, func(t tree) bool { return maps.EqualFunc(t, found, bytes.Equal) }) {
		return fmt.Errorf("found %v, but promised one of %v", found, c.promised)
	}
	if c.promised = []tree{found}; c.damaged.Load() > 0 {
		return errors.New("a file was marked as damaged")
	}
	return c.name.store.Sync()
}

func (t tree) String() (text string) {
	for _, name := range slices.Sorted(maps.Keys(t)) {
		text += fmt.Sprintf("%s:%d:%x,", name, len(t[name]), vfs.Sum(t[name]))
	}
	return text
}

func (c *crasher) readWindow(name string) ([]byte, error) {
	file, err := c.open(name, vfs.Read)
	if err != nil {
		return nil, err
	}
	window := bytes.Repeat([]byte{0xee}, windowBytes+1)
	n, err := c.read(file, window, windowStart)
	return window[:n], err
}

func (c *crasher) resolve(name string) (vfs.Handle, error) {
	entry, err := vfs.Entry{Handle: c.name.fs.Root()}, error(nil)
	for element := range strings.SplitSeq(name, "/") {
		if entry, err = c.name.fs.Lookup(root, entry.Handle, element); err != nil {
			break
		}
	}
	return entry.Handle, err
}

func (c *crasher) open(name string, access vfs.Access) (persist.File, error) {
	h, err := c.resolve(name)
	if err != nil {
		return persist.File{}, err
	}
	return c.name.fs.Stateless(root, h, access)
}

// removeAll checks that the end of the last file frees every object, and leaves sound stores.
func (c *crasher) removeAll() error {
	for t := c.promised[0]; len(t) > 0; {
		if err := c.remove(t, slices.Max(slices.Collect(maps.Keys(t))), persist.Request{}); err != nil {
			return err
		}
	}
	if err := c.restart(); err != nil {
		return err
	}
	c.tally(c.name)
	for _, h := range c.hosts {
		if info := h.store.Info(); info.Extents+info.Objects > 0 {
			return fmt.Errorf("with no file left, %s has %d extents and knows of %d objects", h.address, info.Extents, info.Objects)
		}
	}
	for _, h := range c.hosts {
		c.stop(h)
		if report, err := persist.Check(h.medium, false); err != nil || len(report.Damage) > 0 {
			return errors.Join(err, fmt.Errorf("%s has the damage %v", h.address, report.Damage))
		}
	}
	return nil
}

func TestPowerCutsToAnySubsetOfTheServers(t *testing.T) {
	want, seed := testenv.Number(t, "CRFS_CLUSTER_STATES", 500), uint64(testenv.Number(t, "CRFS_SEED", 1))
	states, done := 0, map[string]int{}
	for ; states < want && !t.Failed(); seed++ {
		synctest.Test(t, func(t *testing.T) {
			c := newCrasher(t, seed, done)
			if err := c.run(); err != nil {
				t.Fatalf("CRFS_SEED=%d, after %d cuts: %v", seed, c.cuts, err)
			}
			states += c.cuts
			for set, count := range c.sets {
				done[set] += count
			}
		})
	}
	t.Logf("%d crash states: %v", states, done)
	kinds := []string{"metadata snapshot", "rewritten byte", "moved byte", "deleted object"}
	for _, s := range steps {
		kinds = append(kinds, s.kind)
	}
	for servers := range crashServers + 1 {
		kinds = append(kinds, describeCut(true, servers+1), describeCut(false, max(1, servers)))
	}
	for _, kind := range kinds {
		if done[kind] == 0 && want >= 500 {
			t.Errorf("no workload had a %s", kind)
		}
	}
}

func TestThePowerCutsCatchABrokenCluster(t *testing.T) {
	for name, breakIt := range map[string]func(*crasher){
		"data servers do not fence":      func(c *crasher) { c.unfenced = func(h *host) bool { return h != c.name } },
		"the name server does not fence": func(c *crasher) { c.unfenced = func(h *host) bool { return h == c.name } },
		"orders to delete are ignored": func(c *crasher) {
			c.tamper.Store(new(func(req *oncrpc.Request) {
				var right crfsproto.Right
				var order crfsproto.Sync
				if args := xdr.Decoder(req.Args); req.Number == uint32(crfsproto.ProcSync) {
					right.Code(args)
					order.Code(args)
					req.Args = xdr.Append(xdr.Append(nil, &right), &crfsproto.Sync{History: order.History})
				}
			}))
		},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				c := newCrasher(t, 1, map[string]int{})
				breakIt(c)
				if err := c.run(); err == nil {
					t.Error("nothing was noticed")
				} else {
					t.Logf("after %d cuts: %.120s", c.cuts, err)
				}
			})
		})
	}
}
