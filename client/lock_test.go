package client_test

import (
	"context"
	"errors"
	"io/fs"
	"math"
	"syscall"
	"testing"

	"github.com/crfs/crfs/client"
)

func create(t *testing.T, c *client.Client) *client.File {
	file, err := c.Create("f")
	must(t, err)
	return file
}

// holdings shows what others hold on the first bytes of a file: x, s or nothing.
func holdings(t *testing.T, prober *client.File) (picture string) {
	t.Helper()
	for offset := range int64(8) {
		shared, sharedErr := prober.TryLockRange(client.Shared, offset, 1)
		exclusive, exclusiveErr := prober.TryLockRange(client.Exclusive, offset, 1)
		must(t, errors.Join(sharedErr, exclusiveErr, prober.UnlockRange(0, 0)))
		switch {
		case exclusive:
			picture += "."
		case shared:
			picture += "s"
		default:
			picture += "x"
		}
	}
	return picture
}

func TestLocksBelongToTheirFile(t *testing.T) {
	onEachSource(t, func(t *testing.T, c *client.Client) {
		ctx, holder, other := t.Context(), create(t, c), create(t, c)
		must(t, errors.Join(
			holder.Lock(ctx, client.Exclusive), holder.LockRange(ctx, client.Shared, 1, 0),
			holder.LockRange(ctx, client.Exclusive, 2, 3), holder.UnlockRange(3, 1),
		))
		if got := holdings(t, other); got != ".sx.xsss" {
			t.Errorf("the ranges are %s", got)
		}
		if got, err := other.TryLock(client.Shared); got || err != nil {
			t.Errorf("a second lock on the whole file gave %v, %v", got, err)
		}
		waited := make(chan error)
		go func() { waited <- other.Lock(ctx, client.Exclusive) }()
		_, err := holder.Write([]byte("news"))
		must(t, errors.Join(err, holder.Unlock(), <-waited))
		if _, err := other.ReadAt(make([]byte, 4), 0); err != nil {
			t.Errorf("the next holder's read gave %v", err)
		}
		must(t, holder.Close())
		if got := holdings(t, other); got != "........" {
			t.Errorf("after Close the ranges are %s", got)
		}
		must(t, other.Close())
	})
}

func TestBadLocksAreRefused(t *testing.T) {
	c, _ := stacked(t)
	ctx, file := context.Background(), create(t, c)
	reader, err := c.Open("f")
	must(t, err)
	wantError(t, file.Lock(ctx, 0), syscall.EINVAL)
	wantError(t, file.LockRange(ctx, client.Shared, -1, 0), syscall.EINVAL)
	wantError(t, file.LockRange(ctx, client.Shared, 5, -1), syscall.EINVAL)
	wantError(t, file.UnlockRange(2, math.MaxInt64), syscall.EINVAL)
	wantError(t, reader.LockRange(ctx, client.Exclusive, 0, 1), syscall.EBADF)
	must(t, errors.Join(file.Close(), reader.Close()))
	wantError(t, file.Lock(ctx, client.Shared), fs.ErrClosed)
}
