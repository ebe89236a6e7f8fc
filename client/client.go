// Package client reads and writes crfs from a Go program, with no mount.
//
// A [Client] is a tree of files with calls in the style of package os. [Dial]
// reaches a crfsd or any other NFSv3 server, and [Stack] works on a local
// directory. Paths are relative to the top of the tree, with or without a
// leading slash, and calls are made as the user who runs the process.
//
// # Written, then durable
//
// A write is copied into a bounded pool and returns at once. Many writes leave
// together as one large chunk, in the background. When [File.Sync] or
// [File.Close] returns nil the data is durable. If it could not be stored, that
// call and every later write, Sync and Close of the file say so: always check
// the error of Close.
//
// [Client.Rename] first makes durable whatever it moves, and fails if it cannot,
// so to write under a temporary name and rename never publishes half a file.
//
// # Checkpoints
//
// On a crfsd, [Client.Commit] seals a directory as one checkpoint, and
// [Client.Latest] finds the one to restart from.
//
// # Without a copy
//
// Large reads and writes of a [Buffer] skip the pool. The server reaches the
// buffer itself, by RDMA or shared memory.
//
// # When the server is away
//
// Calls wait, and then go on. They fail only after [Options].Timeout. A call that
// takes a context returns its cause as soon as it ends, and other calls are not
// disturbed. A change that had been sent by then may still take effect.
package client

import (
	"cmp"
	"crypto/tls"
	"errors"
	"io"
	"io/fs"
	"log/slog"
	"os"
	"strings"
	"time"

	"github.com/crfs/crfs/internal/mount/dirfs"
	"github.com/crfs/crfs/internal/mount/engine"
	"github.com/crfs/crfs/internal/vfs"
)

// The values that zero stands for in [Options].
const (
	DefaultPoolBytes  = 64 << 20
	DefaultChunkBytes = 4 << 20
	DefaultWorkers    = 8
	DefaultTimeout    = 5 * time.Minute
)

// Options configures a Client. The zero value is a good one.
type Options struct {
	// PoolBytes bounds the memory for buffered writes and read-ahead. It must
	// hold at least two chunks.
	PoolBytes int
	// ChunkBytes is the largest transfer: a power of two from 4 KiB to 4 MiB.
	// The default shrinks to a sixteenth of a small pool.
	ChunkBytes int
	// Workers is how many chunks travel at once.
	Workers int

	// Timeout is how long a call waits for a server that has gone away.
	Timeout time.Duration
	// Key is the secret of an export that demands one.
	Key []byte
	// TLS is called for each connection to a tls:// URL, so it can return renewed
	// certificates. Nil trusts the system's authorities, and offers no certificate.
	TLS func() *tls.Config
	// Local is the URL of the data server on this node, or several with commas
	// between. It gets the first copy of what is written, while it has room.
	Local string
	// Path forces one way of moving data over RDMA or shared memory, to measure
	// or diagnose it: "inline", "fast", "chunk", "long" or "direct".
	Path string
	// Flush forces one way of making directly placed data durable: "native",
	// "read" or "request".
	Flush string

	// Logger defaults to slog.Default.
	Logger *slog.Logger
}

// Check reports the first value of o that no source would accept.
func (o Options) Check() error {
	_, err := o.remoteOptions()
	return cmp.Or(o.engineConfig().Check(), err)
}

func (o Options) engineConfig() engine.Config {
	poolBytes, chunkBytes := cmp.Or(o.PoolBytes, DefaultPoolBytes), o.ChunkBytes
	if chunkBytes == 0 {
		for chunkBytes = DefaultChunkBytes; 16*chunkBytes > poolBytes && chunkBytes > os.Getpagesize(); {
			chunkBytes /= 2
		}
	}
	return engine.Config{
		PoolBytes:  poolBytes,
		ChunkBytes: chunkBytes,
		Workers:    cmp.Or(o.Workers, DefaultWorkers),
		Logger:     cmp.Or(o.Logger, slog.Default()),
	}
}

// source is a filesystem that a Client owns.
type source interface {
	vfs.FS
	io.Closer
}

// Client is an open tree of files. It is safe for concurrent use.
type Client struct {
	engine *engine.Engine
	source source
	who    vfs.Cred
	umask  fs.FileMode
	log    *slog.Logger
}

// Engine returns the handle-based layer beneath the client, which package fusefs
// mounts. It is for this module only: its type is internal, and may change in any release.
func (c *Client) Engine() *engine.Engine { return c.engine }

// Stack returns a client that keeps its files, as ordinary files, in a directory
// of another filesystem. That filesystem then sees only large writes.
func Stack(dir string, options Options) (*Client, error) {
	switch {
	case options.forcesTransfers():
		return nil, errNothingToForce
	case len(options.Key) > 0:
		return nil, errors.New("a directory takes no key: leave it out, or name a server")
	}
	tree, err := dirfs.Open(dir)
	if err != nil {
		return nil, err
	}
	return start(tree, options)
}

// start takes charge of source, even if it fails.
func start(source source, options Options) (*Client, error) {
	config := options.engineConfig()
	who, err := vfs.ProcessCred()
	if err != nil {
		return nil, errors.Join(err, source.Close())
	}
	e, err := engine.New(source, config)
	if err != nil {
		return nil, errors.Join(err, source.Close())
	}
	if lacks := source.Describe().Lacks; len(lacks) > 0 {
		config.Logger.Warn("this source cannot give all that crfsd does", "lacks", strings.Join(lacks, "; "))
	}
	umask, err := vfs.ProcessUmask()
	if err != nil {
		umask = 0o022 // a server can be used without /proc
	}
	return &Client{engine: e, source: source, who: who, umask: fs.FileMode(umask), log: config.Logger}, nil
}

// Flush makes every write so far durable. It fails if any open file has lost
// data.
func (c *Client) Flush() error { return c.engine.Flush() }

// Close flushes and closes every open file, and then the connection.
func (c *Client) Close() error {
	err := c.engine.Close()
	if errors.Is(err, engine.ErrClosed) {
		return err
	}
	return errors.Join(err, c.source.Close())
}
