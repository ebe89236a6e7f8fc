package mounter

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/crfs/crfs/client"
	"github.com/crfs/crfs/internal/cli/size"
	"github.com/crfs/crfs/internal/cli/stack"
)

// Source is what to mount: one of Servers, Dir and Store.
type Source struct {
	Servers []string
	Dir     string
	Store   string

	Size        size.Bytes // of a Store to create
	MakeParents bool       // of a Store to create
}

// openSource is a connected Source.
type openSource struct {
	name     string
	client   *client.Client
	embedded *stack.Stack // only for a Store
}

func (s Source) open(ctx context.Context, mountPoint string, options client.Options) (source *openSource, err error) {
	source = &openSource{}
	switch {
	case s.Servers != nil:
		source.name = strings.Join(s.Servers, ",")
		source.client, err = client.Dial(ctx, s.Servers, options)
	case s.Dir != "":
		if source.name, err = realPath(s.Dir); err != nil {
			return nil, fmt.Errorf("%w; give --dir a directory that exists", err)
		}
		if isBeneath(mountPoint, source.name) && mountPoint != source.name {
			return nil, fmt.Errorf("%s would be inside itself; choose a mount point outside %s", mountPoint, s.Dir)
		}
		source.client, err = client.Stack(source.name, options)
	default:
		err = source.embed(ctx, s, options)
	}
	return source, err
}

// embed runs a server in this process, and connects to it like any client.
func (o *openSource) embed(ctx context.Context, s Source, options client.Options) (err error) {
	if o.name, err = filepath.Abs(s.Store); err != nil {
		return err
	}
	if s.MakeParents {
		if err := os.MkdirAll(filepath.Dir(o.name), 0o700); err != nil {
			return fmt.Errorf("%w; name a store with --store", err)
		}
	}
	// The socket loses its name at once, so that no one else can reach it and
	// nothing is left behind by a crash. An open descriptor still leads to it.
	dir, err := os.MkdirTemp("", "crfs")
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, os.RemoveAll(dir)) }()
	socket := filepath.Join(dir, "sock")
	if o.embedded, err = stack.StartPrivate(o.name, s.Size, "shm://"+socket, options.Logger); err != nil {
		return err
	}
	fd, err := unix.Open(socket, unix.O_PATH|unix.O_CLOEXEC, 0)
	if err == nil {
		o.client, err = client.Dial(ctx, []string{fmt.Sprintf("shm:///proc/self/fd/%d", fd)}, options)
	}
	if err != nil {
		return errors.Join(err, o.embedded.Abandon())
	}
	return nil
}

func (o *openSource) close() error { return o.end((*stack.Stack).Close) }

// discard is close for a mount that never worked: it leaves no new store.
func (o *openSource) discard() error { return o.end((*stack.Stack).Abandon) }

func (o *openSource) end(stop func(*stack.Stack) error) error {
	err := o.client.Close()
	if o.embedded != nil {
		err = errors.Join(err, stop(o.embedded))
	}
	return err
}
