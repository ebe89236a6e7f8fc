package main

import (
	"crypto/rand"
	"errors"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/crfs/crfs/client"
	"github.com/crfs/crfs/internal/sys/offheap"
)

// diskCeiling measures the most that a store on the disk could take: direct
// writes over blocks that exist, and one sync at the end.
func (s *suite) diskCeiling() (err error) {
	path := filepath.Join(s.disk, "ceiling")
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|unix.O_DIRECT, 0o600)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, file.Close(), os.Remove(path)) }()
	chunk, err := offheap.Map(-1, client.DefaultChunkBytes, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, offheap.Unmap(chunk)) }()
	_, _ = rand.Read(chunk) // it cannot fail

	var rates []float64
	for range s.rounds + 1 {
		start, sizeBytes := time.Now(), s.shrunk(largeWrites.diskBytes, int64(len(chunk)))
		var group errgroup.Group
		group.SetLimit(writers)
		for offset := int64(0); offset < sizeBytes; offset += int64(len(chunk)) {
			group.Go(func() error { _, err := file.WriteAt(chunk, offset); return err })
		}
		if err := errors.Join(group.Wait(), file.Sync()); err != nil {
			return err
		}
		rates = append(rates, float64(sizeBytes>>20)/time.Since(start).Seconds())
	}
	s.record(directDisk, largeWrites.workload(), "MiB/s", rates[1:]...) // the first round allocates
	return nil
}
