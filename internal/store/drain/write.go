package drain

import (
	"context"
	"errors"
	"fmt"
	"io"
	"syscall"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/crfs/crfs/internal/sys/crc32c"
	"github.com/crfs/crfs/internal/vfs"
)

// Source is a checkpoint to be copied.
type Source struct {
	Entries []Entry // each directory before what it holds, and files with their Sum
	// Open gives the bytes of the file at an index of Entries. They may be [Sparse].
	Open func(ctx context.Context, index int) (io.ReaderAt, error)
	// Place says where the checkpoint belongs, and is called once the files are durable.
	// Its error leaves the copy unfinished.
	Place func() (Place, error)
	// Copied is told of each file that has been written and read back.
	Copied func(index int)
	// A Write always has one file under way. For each further one it takes a slot
	// of ExtraSlots, a semaphore that Writes share, so that none of them starves.
	ExtraSlots chan struct{}
	// Resume says that an earlier attempt may have left files worth keeping.
	Resume bool
}

// Write makes a copy. It reads every file back before it writes the manifest.
func (d *Drain) Write(ctx context.Context, id ID, source Source) error {
	entries := source.Entries
	if err := checkEntries(id, entries); err != nil {
		return err
	}
	if source.Resume {
		if err := d.target.sweep(ctx); err != nil {
			return err
		}
	}
	sums := make([]blockSums, len(entries))
	files, filesCtx := errgroup.WithContext(ctx)
	own := make(chan struct{}, 1)
	for i := 0; i < len(entries) && filesCtx.Err() == nil; i++ {
		if entries[i].Type() != syscall.S_IFREG {
			continue
		}
		if !d.target.canHold(entries[i].key(id)) {
			entries[i].Key = otherKey(id, i)
		}
		slot := acquireEither(own, source.ExtraSlots)
		files.Go(func() (err error) {
			defer func() { <-slot }()
			if sums[i], err = d.writeFile(filesCtx, id, source, i); err != nil {
				return fmt.Errorf("%s: %w", entries[i].Path, err)
			}
			source.Copied(i)
			return nil
		})
	}
	if err := files.Wait(); err != nil {
		return err
	}
	if err := ctx.Err(); err != nil {
		return err
	}
	if err := d.writeChecksums(ctx, id, entries, sums); err != nil {
		return err
	}
	if err := d.target.finish(id.dataDir(), entries); err != nil {
		return err
	}
	// This finds a target that takes two names for one, by folding case.
	if err := d.checkSizes(ctx, id, entries); err != nil {
		return err
	}
	place, err := source.Place()
	if err != nil {
		return err
	}
	if err := d.SetPlace(ctx, id, place); err != nil {
		return err
	}
	if err := putJSON(ctx, d, id.manifestKey(), formatOf(entries), entries); err != nil {
		return err
	}
	d.readThrough.Add(id, time.Now())
	return nil
}

// acquireEither takes a slot of one of two semaphores, and prefers the first.
func acquireEither(first, second chan struct{}) chan struct{} {
	select {
	case first <- struct{}{}:
		return first
	default:
	}
	select {
	case first <- struct{}{}:
		return first
	case second <- struct{}{}:
		return second
	}
}

// writeFile returns the checksums of the file's blocks.
func (d *Drain) writeFile(ctx context.Context, id ID, source Source, index int) (blockSums, error) {
	entry := source.Entries[index]
	if source.Resume {
		if sums, err := d.readBack(ctx, id, entry); !errors.Is(err, errNoObject) && !errors.Is(err, ErrDamaged) {
			return sums, err
		}
	}
	content, err := source.Open(ctx, index)
	if err == nil {
		err = d.target.put(ctx, entry.key(id), io.NewSectionReader(content, 0, entry.Size))
	}
	if err != nil {
		return blockSums{}, err
	}
	return d.readBack(ctx, id, entry)
}

// readBack compares an object with the checksum that its writers made, and
// returns the checksums of its blocks.
func (d *Drain) readBack(ctx context.Context, id ID, entry Entry) (blockSums, error) {
	sums := blockSums{listed: true}
	var end int64
	var whole uint32
	err := d.scan(ctx, entry.key(id), entry.Size, func(offset int64, block []byte) error {
		whole, end = crc32c.Extend(crc32c.ExtendZeros(whole, offset-end), block), offset+int64(len(block))
		if sum := vfs.Sum(block); sum != zeroSum || end == entry.Size {
			sums.list(offset, sum)
		}
		return nil
	})
	if err == nil && whole != entry.Sum {
		err = fmt.Errorf("it reads back wrong: %w", ErrDamaged)
	}
	if err != nil || entry.Size <= blockBytes {
		return blockSums{}, err
	}
	return sums.compact(entry.Size), nil
}

// fill is io.ReadFull, except that only a clean end counts as one: a broken
// connection says io.ErrUnexpectedEOF too, and must not pass for a short object.
func fill(ctx context.Context, from io.Reader, into []byte) (filled int, err error) {
	for err = ctx.Err(); filled < len(into) && err == nil; {
		var count int
		count, err = from.Read(into[filled:])
		filled += count
	}
	if err == io.EOF { //nolint:errorlint // a wrapped one is no clean end
		return filled, nil
	}
	return filled, err
}
