package drain

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"syscall"
	"time"

	"golang.org/x/sync/errgroup"
)

// Source is a checkpoint to be copied.
type Source struct {
	Entries []Entry // each directory before what it holds, and files with their Sum
	// Open gives the bytes of the file at an index of Entries. They may be [Sparse] and [Spread].
	Open func(ctx context.Context, index int) (io.ReaderAt, error)
	// Place says where the checkpoint belongs, and is called once the files are durable.
	// Its error leaves the copy unfinished.
	Place func() (Place, error)
	// Copied is told of each file that has been written and read back.
	Copied func(index int)
	// A Write always has one file under way, and more if it has movers. For each further
	// one it takes a slot of ExtraSlots, a semaphore that Writes share, so that none of them starves.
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
	own := make(chan struct{}, 1+Lanes*d.count)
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
		if sums, err := d.findWhole(ctx, id, entry); !errors.Is(err, errNoObject) && !errors.Is(err, ErrDamaged) {
			return sums, err
		}
	}
	content, err := source.Open(ctx, index)
	if err == nil {
		err = d.put(ctx, entry.key(id), content, entry.Size)
	}
	if err != nil {
		return blockSums{}, err
	}
	return d.readBack(ctx, id, entry)
}

// findWhole is readBack for an object that may be missing, or may be too long.
func (d *Drain) findWhole(ctx context.Context, id ID, entry Entry) (blockSums, error) {
	beyond, err := d.target.get(ctx, entry.key(id), entry.Size, 1)
	if err != nil {
		return blockSums{}, err
	}
	count, err := fill(ctx, beyond, make([]byte, 1))
	if err = errors.Join(err, beyond.Close()); err == nil && count > 0 {
		err = fmt.Errorf("it is too long: %w", ErrDamaged)
	}
	if err != nil {
		return blockSums{}, err
	}
	return d.readBack(ctx, id, entry)
}

// readBack compares an object with the checksum that its writers made, and
// returns the checksums of its blocks.
func (d *Drain) readBack(ctx context.Context, id ID, entry Entry) (blockSums, error) {
	var pieces []scanned
	err := d.scan(ctx, entry.key(id), entry.Size, func(piece scanned) error {
		pieces = append(pieces, piece)
		return nil
	})
	if err != nil {
		return blockSums{}, err
	}
	slices.SortFunc(pieces, func(a, b scanned) int { return cmp.Compare(a.start, b.start) })
	sums := blockSums{listed: true}
	for _, piece := range pieces {
		sums.stored = append(sums.stored, piece.sums.stored...)
	}
	if sums.whole(entry.Size) != entry.Sum {
		return blockSums{}, fmt.Errorf("it reads back wrong: %w", ErrDamaged)
	}
	if entry.Size <= blockBytes {
		return blockSums{}, nil
	}
	return sums.compact(entry.Size), nil
}
