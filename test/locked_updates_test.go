package e2e

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strconv"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/internal/testenv/rig"
)

// appenderVariable has the test binary be the appender that it names.
const appenderVariable = "_CRFS_APPENDER"

// A log is a header with a slot for each appender, and then records.
const (
	appenders     = 9
	maxPerHold    = 15 // updates under one hold of a lock, each of which finds the end anew
	recordBytes   = 8
	logHeadBytes  = 4096
	appendLockAt  = logHeadBytes - 1
	scratchRecord = ^uint64(0)
)

// logs names the files, each with the locks that exclude one another on it.
var logs = []string{"flock", "whole", "ranges", "lockfile"}

var endFinders = []func(*os.File) (int64, error){
	func(f *os.File) (int64, error) { return f.Seek(0, io.SeekEnd) },
	func(f *os.File) (int64, error) { return f.Seek(0, io.SeekEnd) }, // the likeliest to fail
	func(f *os.File) (int64, error) { return f.Seek(0, unix.SEEK_HOLE) },
	func(f *os.File) (int64, error) { return sizeOf(f.Stat()) },
	func(f *os.File) (int64, error) { return sizeOf(os.Stat(f.Name())) },
	func(f *os.File) (int64, error) {
		var stat unix.Statx_t
		err := unix.Statx(int(f.Fd()), "", unix.AT_EMPTY_PATH, unix.STATX_SIZE, &stat)
		return int64(stat.Size), err
	},
	func(f *os.File) (int64, error) { // reads from a little before where the end should be
		from, err := f.Seek(-logHeadBytes, io.SeekEnd)
		if err != nil {
			return 0, err
		}
		rest, err := io.Copy(io.Discard, f)
		return from + rest, err
	},
}

func sizeOf(info os.FileInfo, err error) (int64, error) {
	if err != nil {
		return 0, err
	}
	return info.Size(), nil
}

type appender struct {
	rank int
	dir  string
	rng  *rand.Rand
	kept map[string]*os.File
}

// appendUnderLocks is the life of one appender's process.
func appendUnderLocks(rank int, args []string) error {
	seed, seedErr := strconv.ParseUint(args[1], 10, 64)
	updates, err := strconv.Atoi(args[2])
	a := appender{rank: rank, dir: args[0], rng: rand.New(rand.NewPCG(seed, uint64(rank))), kept: map[string]*os.File{}}
	holds := 0
	for update := 0; update < updates && err == nil && seedErr == nil; holds++ {
		var records []uint64
		for range min(1+a.rng.IntN(maxPerHold), updates-update) {
			update++
			records = append(records, uint64(rank)<<32|uint64(update))
		}
		name := logs[a.rng.IntN(5*len(logs)-4)/5] // waiting for the lock file is slow, so it gets few
		if err = a.update(name, records); err != nil {
			err = fmt.Errorf("update %d, of %s: %w", update, name, err)
		}
	}
	fmt.Print(holds)
	return errors.Join(seedErr, err)
}

func (a *appender) update(name string, records []uint64) (err error) {
	path := filepath.Join(a.dir, name)
	if name == "lockfile" { // close-to-open alone must do
		for err = os.Mkdir(path+".lock", 0o755); errors.Is(err, os.ErrExist); err = os.Mkdir(path+".lock", 0o755) {
			err = openAndClose(path, os.O_RDONLY)
			if time.Sleep(time.Millisecond); err != nil {
				break
			}
		}
		if err != nil {
			return err
		}
		defer func() { err = errors.Join(err, os.Remove(path+".lock")) }()
	}
	file := a.kept[name]
	if file == nil {
		if file, err = os.OpenFile(path, os.O_RDWR|os.O_CREATE, 0o644); err != nil {
			return err
		}
	}
	if name == "ranges" { // these writes race with others' search for the end
		if err := a.writeOwnSlot(file); err != nil {
			return err
		}
	}
	unlock, err := a.lock(name, file)
	for i := 0; i < len(records) && err == nil; i++ {
		err = a.append(file, records[i], i == 0 && name != "ranges")
	}
	if a.kept[name] = file; err != nil {
		return err
	}
	switch way := a.rng.IntN(3); {
	case way == 0 && name != "lockfile":
		return unlock()
	case way == 1:
		err = unlock()
	}
	delete(a.kept, name)
	return errors.Join(err, file.Close())
}

func (a *appender) writeOwnSlot(file *os.File) error {
	at := int64(a.rank * recordBytes)
	err := lockRange(file, unix.F_OFD_SETLKW, unix.F_WRLCK, at, recordBytes)
	for i := 0; i < 4 && err == nil; i++ {
		_, err = file.WriteAt(make([]byte, recordBytes), at)
	}
	return errors.Join(err, lockRange(file, unix.F_OFD_SETLK, unix.F_UNLCK, at, recordBytes))
}

func (a *appender) lock(name string, file *os.File) (unlock func() error, err error) {
	switch name {
	case "lockfile":
		return func() error { return nil }, nil
	case "flock":
		return func() error { return unix.Flock(int(file.Fd()), unix.LOCK_UN) }, unix.Flock(int(file.Fd()), unix.LOCK_EX)
	}
	command, start, length := []int{unix.F_SETLKW, unix.F_OFD_SETLKW}[a.rng.IntN(2)], int64(0), int64(0)
	if name == "ranges" {
		start, length = appendLockAt, 1
	}
	return func() error { return lockRange(file, command, unix.F_UNLCK, start, length) }, lockRange(file, command, unix.F_WRLCK, start, length)
}

func (a *appender) append(file *os.File, record uint64, mayShrink bool) error {
	data := binary.BigEndian.AppendUint64(nil, record)
	way := a.rng.IntN(len(endFinders) + 1)
	if way == len(endFinders) {
		_, err := unix.Pwritev2(int(file.Fd()), [][]byte{data}, 0, unix.RWF_APPEND)
		return err
	}
	end, err := endFinders[way](file)
	if err != nil {
		return err
	}
	if !mayShrink || a.rng.IntN(8) > 0 {
		_, err = file.WriteAt(data, end)
		return err
	}
	// Other nodes may see the longer file, and must not believe it afterwards.
	_, err = file.WriteAt(binary.BigEndian.AppendUint64(data, scratchRecord), end)
	return errors.Join(err, file.Sync(), file.Truncate(end+recordBytes))
}

func TestNoUpdateUnderALockIsLost(t *testing.T) {
	updates, seed := testenv.Number(t, "CRFS_LOCKED_UPDATES", 20_000)/appenders+1, testenv.Rand(t).Uint64()
	if limit := time.Duration(updates*appenders) * 10 * time.Millisecond; limit > rig.Limit {
		rig.Limit = limit
	}
	server := rig.Serve(t, rig.ServerOptions{Size: fmt.Sprint(128+updates*appenders>>10, "M")})
	mounts := []*rig.Mounted{rig.Mount(t, "--server", server.URL("tcp")), rig.Mount(t, "--server", server.URL("tcp")), rig.Mount(t, "--server", server.URL("shm"))}
	for _, name := range logs {
		putFile(t, mounts[0].Path(name), make([]byte, logHeadBytes))
	}
	self, err := os.Executable()
	check(t, err)
	var running []*rig.Process
	for rank := range appenders {
		launch := rig.Launch{Env: []string{fmt.Sprint(appenderVariable, "=", rank), "GODEBUG=asyncpreemptoff=1"}}
		running = append(running, launch.Start(t, self, mounts[rank%len(mounts)].Dir, fmt.Sprint(seed), fmt.Sprint(updates)))
	}
	holds := 0
	for _, process := range running {
		result := process.Wait()
		count, err := strconv.Atoi(result.Stdout)
		if holds += count; result.Code != 0 || err != nil {
			t.Fatalf("an appender gave %+v", result)
		}
	}

	seen := map[uint64]bool{}
	for _, name := range logs {
		log, err := os.ReadFile(mounts[0].Path(name))
		check(t, err)
		for at := logHeadBytes; at < len(log); at += recordBytes {
			record := binary.BigEndian.Uint64(log[at:])
			if record == 0 || record == scratchRecord || seen[record] {
				t.Fatalf("%s holds %x at offset %d", name, record, at)
			}
			seen[record] = true
		}
	}
	t.Logf("%d of %d updates are there, from %d holds of a lock", len(seen), updates*appenders, holds)
	expectEqual(t, "updates", len(seen), updates*appenders)
}
