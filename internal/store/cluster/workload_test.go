package cluster_test

import (
	"errors"
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"
	"syscall"
	"testing/synctest"
	"time"

	"github.com/crfs/crfs/internal/store/cluster"
	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/internal/vfs"
	"github.com/crfs/crfs/persist"
)

// change is one call of a workload, on a file in "live".
type change struct {
	tree    tree // to be made what the call would leave
	name    string
	file    persist.File
	request persist.Request
}

// steps are the calls. One that is not durable may leave the changes before it unstable.
var steps = []struct {
	kind    string
	weight  int
	durable bool
	run     func(*crasher, change) error
}{
	{"write", 6, true, func(c *crasher, ch change) error { return c.write(ch.file, c.batch(ch, 1), nil) }},
	{"strided write", 3, true, func(c *crasher, ch change) error { return c.write(ch.file, c.batch(ch, 4), nil) }},
	{"late publication", 2, true, (*crasher).writeLate},
	{"relayed write", 3, false, func(c *crasher, ch change) error { return second(ch.file.In(ch.request).Write(c.batch(ch, 2))) }},
	{"truncation", 2, false, (*crasher).truncate},
	{"removal", 1, false, func(c *crasher, ch change) error { return c.remove(ch.tree, ch.name, ch.request) }},
	{"snapshot", 3, false, (*crasher).snapshot},
	{"retirement", 1, false, (*crasher).retire},
	{"pause", 3, false, func(*crasher, change) error { time.Sleep(time.Second); return nil }},
}

func (c *crasher) step() error {
	last := c.promised[len(c.promised)-1]
	ch := change{tree: maps.Clone(last), name: fmt.Sprint("live/", c.rng.IntN(crashFiles)), request: persist.Request{Unstable: c.rng.IntN(2) == 0}}
	kind, durable, run := "creation", false, (*crasher).create
	if _, exists := last[ch.name]; exists {
		var err error
		if ch.file, err = c.open(ch.name, vfs.Read|vfs.Write); err != nil {
			return err
		}
		total := 0
		for _, s := range steps {
			if total += s.weight; c.rng.IntN(total) < s.weight {
				kind, durable, run = s.kind, s.durable, s.run
			}
		}
	}
	err := run(c, ch)
	switch {
	case !c.name.runs(): // the call is done or not done
		c.promised = append(c.promised, ch.tree)
		return nil
	case vfs.IsAway(err):
		c.done["wait for a server"]++
		return nil
	case err != nil:
		return fmt.Errorf("%s of %s: %w", kind, ch.name, err)
	case durable || !ch.request.Unstable && !maps.EqualFunc(last, ch.tree, slices.Equal):
		c.promised = nil
	}
	c.promised = append(c.promised, ch.tree)
	c.done[kind]++
	return nil
}

// batch returns so many runs with gaps between them, which often overwrite others.
func (c *crasher) batch(ch change, runs int) (batch vfs.Batch) {
	window, stride := slices.Clone(ch.tree[ch.name]), windowBytes/runs
	for i := range runs {
		data := testenv.Bytes(c.rng.Uint64(), 1+c.rng.IntN(stride/2))
		at := i*stride + c.rng.IntN(stride-len(data))
		window = resize(window, max(len(window), at+len(data)))
		copy(window[at:], data)
		batch.Runs, batch.Data = append(batch.Runs, vfs.NewBatch(data, int64(windowStart+at)).Runs...), append(batch.Data, data...)
	}
	ch.tree[ch.name] = window
	return batch
}

func resize(window []byte, length int) []byte {
	resized := make([]byte, length)
	copy(resized, window)
	return resized
}

// writeLate lets the name server hear of an object before it is published, or even give up on it.
func (c *crasher) writeLate(ch change) error {
	delay, ends := []time.Duration{time.Second, 2 * time.Second, 2 * time.Second, 12 * time.Second}[c.rng.IntN(4)], c.rng.IntN(4) == 0
	return c.write(ch.file, c.batch(ch, 1), func() {
		if ends {
			c.name.cluster.EndSession(mountSession)
		}
		time.Sleep(delay)
		delay, ends = 0, false
	})
}

func (c *crasher) truncate(ch change) error {
	length := c.rng.IntN(windowBytes)
	ch.tree[ch.name] = resize(ch.tree[ch.name], length)
	return second(ch.file.In(ch.request).Truncate(int64(windowStart + length)))
}

// create makes an empty file, or a clone of another.
func (c *crasher) create(ch change) error {
	fs, source := c.name.fs.In(ch.request), fmt.Sprint([]string{"live/", "snapshot/"}[c.rng.IntN(2)], c.rng.IntN(crashFiles))
	dir, err := c.resolve("live")
	if err != nil {
		return err
	}
	from, err := c.resolve(source)
	if ch.tree[ch.name] = ch.tree[source]; err != nil {
		return second(fs.Make(root, dir, path.Base(ch.name), vfs.Spec{Mode: syscall.S_IFREG | 0o644}))
	}
	return second(fs.Clone(root, from, dir, path.Base(ch.name), false))
}

func (c *crasher) remove(t tree, name string, request persist.Request) error {
	fs := c.name.fs.In(request)
	if delete(t, name); !strings.Contains(name, "/") {
		return fs.Rmdir(root, fs.Root(), name)
	}
	dir, err := c.resolve(path.Dir(name))
	if err != nil {
		return err
	}
	return fs.Unlink(root, dir, path.Base(name))
}

// snapshot makes a sealed copy of "live", or removes a part of the last.
func (c *crasher) snapshot(ch change) error {
	names := slices.Sorted(maps.Keys(ch.tree))
	if last := names[len(names)-1]; strings.HasPrefix(last, "snapshot") {
		return c.remove(ch.tree, last, ch.request)
	}
	for _, name := range names {
		ch.tree[strings.Replace(name, "live", "snapshot", 1)] = ch.tree[name]
	}
	live, err := c.resolve("live")
	if err != nil {
		return err
	}
	return second(c.name.fs.In(ch.request).Clone(root, live, c.name.fs.Root(), "snapshot", true))
}

// retire begins to empty a server, which goes on beside the next steps or before them.
func (c *crasher) retire(change) error {
	active := slices.DeleteFunc(c.name.cluster.Servers(), func(s cluster.Server) bool { return s.State != cluster.Active })
	if len(active) < 2 {
		return nil
	}
	err := c.name.cluster.Retire(active[c.rng.IntN(len(active))].ID, false)
	if c.rng.IntN(2) == 0 {
		synctest.Wait()
	}
	if errors.Is(err, syscall.EHOSTUNREACH) || errors.Is(err, syscall.ENOSPC) { // servers have just lost their power
		return nil
	}
	return err
}
