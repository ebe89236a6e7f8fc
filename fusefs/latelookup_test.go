package fusefs

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"

	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/internal/testenv/rig"
)

// delay says where the first lookup of the name "late" loses its processor.
type delay string

const (
	beforeCounting  delay = "before it is counted"
	beforeAnswering delay = "before it is answered"
	withForgets     delay = "with the forgets later still"
)

// lateAnswer is a mount with --writeback, on which "early" and "d/late" name one
// file. go-fuse serves it, in the loop's stead.
type lateAnswer struct {
	*filesystem
	server  *Server
	beneath string
	delay   delay

	held     atomic.Bool
	released chan struct{}
	release  func()
	forgets  chan func() // those that are held back
}

func mountLate(t *testing.T, contents []byte, delay delay) (l *lateAnswer, early, late string) {
	c, beneath := stack(t)
	must(t, errors.Join(os.Mkdir(beneath+"/d", 0o755), os.WriteFile(beneath+"/early", contents, 0o644), os.Link(beneath+"/early", beneath+"/d/late")))
	options, dir := Options{Writeback: true, Logger: quiet}, rig.MountPoint(t)
	l = &lateAnswer{
		filesystem: newFilesystem(c.Engine(), options), server: &Server{mountpoint: dir}, beneath: beneath, delay: delay,
		released: make(chan struct{}), forgets: make(chan func(), 100),
	}
	l.release = sync.OnceFunc(func() { close(l.released) })
	kernel, err := fuse.NewServer(l, dir, mountOptions(options))
	must(t, err)
	go kernel.Serve()
	must(t, kernel.WaitMount())
	t.Cleanup(func() { l.release(); must(t, kernel.Unmount()) })
	return l, dir + "/early", dir + "/d/late"
}

func (l *lateAnswer) Lookup(cancel <-chan struct{}, in *fuse.InHeader, name string, out *fuse.EntryOut) fuse.Status {
	if name != "late" {
		return l.filesystem.Lookup(cancel, in, name, out)
	}
	hold := func() {
		if !l.held.Swap(true) {
			<-l.released
		}
	}
	defer hold()
	asked := l.now()
	entry, err := l.engine.Lookup(l.groups.guess(in.Caller), l.handle(in.NodeId), name)
	if l.delay == beforeCounting {
		hold()
	}
	if err == nil {
		l.replyEntry(in, name, entry, asked, out)
	}
	return l.status(err)
}

func (l *lateAnswer) Forget(id, lookups uint64) {
	if l.delay == withForgets {
		l.forgets <- func() { l.filesystem.Forget(id, lookups) }
	} else {
		l.filesystem.Forget(id, lookups)
	}
}

func (l *lateAnswer) Write(_ <-chan struct{}, in *fuse.WriteIn, data []byte) (uint32, fuse.Status) {
	return uint32(len(data)), l.status(l.write(in, data))
}

func (l *lateAnswer) Read(_ <-chan struct{}, in *fuse.ReadIn, data []byte) (fuse.ReadResult, fuse.Status) {
	loan, err := l.read(in, data)
	if err != nil {
		return nil, l.status(err)
	}
	defer loan.Return()
	return fuse.ReadResultData(slices.Concat(loan.Pieces...)), fuse.OK
}

func (l *lateAnswer) evicted() bool {
	l.nodes.mu.RLock()
	defer l.nodes.mu.RUnlock()
	lookups := uint64(0)
	for _, n := range l.nodes.byID {
		if n.name == "late" || n.name == "early" {
			lookups += n.lookups
		}
	}
	return map[delay]bool{beforeCounting: lookups == 0, beforeAnswering: lookups == 1, withForgets: len(l.forgets) > 0}[l.delay]
}

// overtake has change, and the eviction of the kernel's inode, overtake the
// lookup that use begins with. It returns the name that the file is left with.
func overtake(t *testing.T, old []byte, delay delay, change, use func(path string) error) (path string) {
	l, early, late := mountLate(t, old, delay)
	awaitUse := start(t, l.server, func() error { return use(late) })
	rig.Eventually(t, "the lookup is held", l.held.Load)
	must(t, start(t, l.server, func() error { return change(early) })())
	rig.Eventually(t, "the writer is released", func() bool { return l.engine.Stats().OpenFiles == 0 })
	must(t, os.Remove(early))
	rig.Eventually(t, "the kernel evicts the inode", l.evicted)
	l.release()
	must(t, awaitUse())
	for len(l.forgets) > 0 {
		(<-l.forgets)()
	}
	return late
}

func TestWritebackSurvivesAnAnswerThatAChangeHasOvertaken(t *testing.T) {
	old, more, moment := testenv.Bytes(1, 5000), testenv.Bytes(2, 7000), time.Unix(1e9, 0)
	stat := func(path string) error { _, err := os.Stat(path); return err }
	appendMore := func(path string) error {
		file, err := os.OpenFile(path, os.O_WRONLY|os.O_APPEND, 0)
		if err != nil {
			return err
		}
		_, err = file.Write(more)
		return errors.Join(err, file.Close())
	}
	resize := func(size int64) func(string) error {
		return func(path string) error { return os.Truncate(path, size) }
	}
	for name, race := range map[string]struct {
		change, use func(path string) error
		want        []byte
		wantMtime   time.Time
		needsForget bool // the limit that docs/semantics.md states
	}{
		"append, stat":   {change: appendMore, use: stat, want: slices.Concat(old, more)},
		"append, append": {change: appendMore, use: appendMore, want: slices.Concat(old, more, more)},
		"extend, append": {change: resize(6000), use: appendMore, want: slices.Concat(old, make([]byte, 1000), more)},
		"shrink, stat":   {change: resize(100), use: stat, want: old[:100]},
		"shrink, append": {change: resize(100), use: appendMore, want: slices.Concat(old[:100], more), needsForget: true},
		"set the time, stat": {
			change: func(path string) error { return os.Chtimes(path, moment, moment) },
			use:    stat, want: old, wantMtime: moment,
		},
	} {
		for _, delay := range []delay{beforeCounting, beforeAnswering, withForgets} {
			if race.needsForget && delay == withForgets {
				continue
			}
			t.Run(name+"/"+string(delay), func(t *testing.T) {
				path := overtake(t, old, delay, race.change, race.use)
				info, err := os.Stat(path)
				must(t, err)
				if info.Size() != int64(len(race.want)) || !race.wantMtime.IsZero() && !info.ModTime().Equal(race.wantMtime) {
					t.Errorf("stat gives %d bytes at %v", info.Size(), info.ModTime())
				}
				if got, err := os.ReadFile(path); err != nil || !bytes.Equal(got, race.want) {
					t.Errorf("read %d bytes that are not the %d written: %v", len(got), len(race.want), err)
				}
			})
		}
	}
}

func TestWritebackWritersShareAnInodeThatIsReplacedAsOneOpens(t *testing.T) {
	l, early, late := mountLate(t, []byte("old "), beforeAnswering)
	var first, second *os.File
	open := func(path string, file **os.File) func() error {
		return start(t, l.server, func() (err error) {
			*file, err = os.OpenFile(path, os.O_WRONLY|os.O_APPEND, 0)
			return err
		})
	}
	awaitSecond := open(late, &second)
	rig.Eventually(t, "the lookup is held", l.held.Load)
	must(t, os.WriteFile(l.beneath+"/early", []byte("changed elsewhere "), 0o644))
	must(t, open(early, &first)())
	l.release()
	must(t, awaitSecond())
	_, firstErr := first.WriteString("first ")
	_, secondErr := second.WriteString("second")
	must(t, errors.Join(firstErr, secondErr, first.Close(), second.Close()))
	if got, err := os.ReadFile(l.beneath + "/early"); string(got) != "changed elsewhere first second" {
		t.Errorf("stored %q, %v", got, err)
	}
}

func TestWritebackReopensADescriptorWhoseInodeIsReplaced(t *testing.T) {
	l, early, _ := mountLate(t, []byte("old"), beforeAnswering)
	reader, err := os.Open(early)
	must(t, err)
	must(t, os.WriteFile(l.beneath+"/early", []byte("changed elsewhere"), 0o644))
	_, statErr := os.Stat(early)
	writeErr := os.WriteFile(fmt.Sprint("/proc/self/fd/", reader.Fd()), []byte("new"), 0)
	must(t, errors.Join(statErr, writeErr, reader.Close()))
	if got, err := os.ReadFile(early); string(got) != "new" {
		t.Errorf("read %q, %v", got, err)
	}
}
