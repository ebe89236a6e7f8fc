// Package drain keeps copies of checkpoints in capacity storage: a directory or
// an S3 bucket. It knows nothing of the store.
//
// Each copy has an ID that is never used again, and these parts:
//
//	data/ID/...            the checkpoint's files, as they were
//	data/ID.other/N        those whose names the target cannot hold
//	checksums/ID           the CRC32C of each MiB of the larger files
//	places/ID.json         where the checkpoint belongs; rewritten when it moves
//	places/ID.spare        the same again
//	manifests/ID.json      names, attributes and checksums
//
// The manifest is written last and deleted first, so a copy is whole exactly
// when it has one. No name in a checkpoint can collide with anything outside
// its own data/ID.
package drain

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"strings"
	"time"

	lru "github.com/hashicorp/golang-lru/v2"
	"golang.org/x/sync/singleflight"
)

var (
	// ErrDamaged means that the drain answered, with other bytes than it was given.
	ErrDamaged = errors.New("the drained copy is damaged")
	// ErrNoCopy means that the drain answered, and holds no such copy.
	ErrNoCopy = errors.New("the drain does not hold the copy")
	// ErrNoDirectory means that a directory drain is not there.
	ErrNoDirectory = errors.New("no such directory; create or mount it")

	errNoObject = errors.New("missing")
)

// target stores objects under slash-separated keys.
type target interface {
	// An object is written in pieces, by any hosts, between begin and either complete
	// or abort. Only complete replaces an older one, unless it is not in several.
	shape(size int64) shape
	begin(ctx context.Context, key string, several bool) (upload string, err error)
	// putPiece may skip the holes of content that is Sparse.
	putPiece(ctx context.Context, order Order, content io.ReaderAt) (tag string, err error)
	complete(ctx context.Context, whole Order, tags map[int]string) error
	abort(ctx context.Context, whole Order)
	// get reads from offset on: length bytes, or all if that is negative. It
	// gives fewer where the object ends, and errNoObject if there is none.
	// What it returns may be Sparse, and can then seek.
	get(ctx context.Context, key string, offset, length int64) (io.ReadCloser, error)
	// list returns the sizes of the objects at any depth beneath dir, by key.
	list(ctx context.Context, dir string) (map[string]int64, error)
	// remove deletes an object or all beneath a directory, if there is any.
	remove(ctx context.Context, key string) error
	// sweep deletes what puts that were cut short have left. It spares those under way.
	sweep(ctx context.Context) error
	canHold(key string) bool
	// finish makes the objects beneath dir as like the entries as it can, and
	// durable even if the run that put them was cut short.
	finish(dir string, entries []Entry) error
}

// Drain is a target and the copies in it. It is safe for concurrent use, with
// one Write or Delete of a copy at a time.
type Drain struct {
	location string
	target   target
	cache    *lru.Cache[string, []byte]
	fetches  *singleflight.Group
	crew

	readThrough *lru.Cache[ID, time.Time] // when each copy last proved whole
}

// Open returns the drain at a directory's path or at s3://bucket/prefix. It
// does not touch the target, which may be away for now.
func Open(location string) (*Drain, error) {
	d := &Drain{fetches: new(singleflight.Group)}
	var err error
	switch scheme, _, isURL := strings.Cut(location, "://"); {
	case !isURL:
		d.target, d.location, err = openDirectory(location)
	case scheme == "s3":
		d.target, d.location, err = openBucket(location)
	default:
		err = errors.New("give a directory or s3://bucket/prefix")
	}
	if err != nil {
		return nil, fmt.Errorf("drain %s: %w", location, err)
	}
	// They refuse only a size below 1.
	d.cache, _ = lru.New[string, []byte](cachedBlocks)
	d.readThrough, _ = lru.New[ID, time.Time](trustedCopies)
	return d, nil
}

// String returns the location in a canonical form.
func (d *Drain) String() string { return d.location }

// ID names a copy.
type ID string

// NewID returns a fresh ID, which shows a person the checkpoint's time and name.
func NewID(name string, committed time.Time) ID {
	plain := strings.Map(func(r rune) rune {
		if r == '-' || r == '.' || '0' <= r && r <= '9' || 'a' <= r && r <= 'z' || 'A' <= r && r <= 'Z' {
			return r
		}
		return '_'
	}, name)
	return ID(fmt.Sprintf("%s-%.48s-%.13s", committed.UTC().Format("20060102T150405Z"), plain, strings.ToLower(rand.Text())))
}

func (id ID) dataDir() string       { return "data/" + string(id) }
func (id ID) otherDir() string      { return id.dataDir() + ".other" }
func (id ID) checksumsKey() string  { return "checksums/" + string(id) }
func (id ID) placeKey() string      { return "places/" + string(id) + ".json" }
func (id ID) sparePlaceKey() string { return "places/" + string(id) + ".spare" }
func (id ID) manifestKey() string   { return "manifests/" + string(id) + ".json" }

// FilesOf returns where a person finds a copy's files.
func (d *Drain) FilesOf(id ID) string { return d.location + "/" + id.dataDir() }

// Delete removes a copy, whole or not.
func (d *Drain) Delete(ctx context.Context, id ID) error {
	for _, key := range []string{id.manifestKey(), id.placeKey(), id.sparePlaceKey(), id.checksumsKey(), id.otherDir(), id.dataDir()} {
		if err := d.target.remove(ctx, key); err != nil {
			return err
		}
	}
	return d.target.sweep(ctx)
}

// putSmall stores an object and reads it back.
func (d *Drain) putSmall(ctx context.Context, key string, content []byte) error {
	if err := d.put(ctx, key, bytes.NewReader(content), int64(len(content))); err != nil {
		return err
	}
	stored, err := d.getSmall(ctx, key)
	if err == nil && !bytes.Equal(stored, content) {
		err = fmt.Errorf("%s reads back wrong: %w", key, ErrDamaged)
	}
	return err
}

func (d *Drain) getSmall(ctx context.Context, key string) ([]byte, error) {
	object, err := d.target.get(ctx, key, 0, -1)
	if err != nil {
		return nil, err
	}
	content, err := io.ReadAll(object)
	return content, errors.Join(err, object.Close())
}
