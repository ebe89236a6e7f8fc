package client_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"log"
	"os"

	"github.com/crfs/crfs/client"
	"github.com/crfs/crfs/persist"
	"github.com/crfs/crfs/server"
)

// scratch returns a client on a temporary directory. A job would call Dial.
func scratch() (c *client.Client, discard func()) {
	dir, err := os.MkdirTemp("", "example")
	if err != nil {
		log.Fatal(err)
	}
	if c, err = client.Stack(dir, client.Options{}); err != nil {
		log.Fatal(err)
	}
	return c, func() {
		if err := errors.Join(c.Close(), os.RemoveAll(dir)); err != nil {
			log.Fatal(err)
		}
	}
}

// A checkpoint is written under a temporary name and then renamed, so a crash
// at any moment leaves either the old one or the new.
func Example() {
	c, discard := scratch()
	defer discard()

	file, err := c.Create("state.tmp")
	if err != nil {
		log.Fatal(err)
	}
	_, err = fmt.Fprint(file, "step 4000")
	if err := errors.Join(err, file.Close()); err != nil {
		log.Fatal(err)
	}
	if err := c.Rename("state.tmp", "state"); err != nil {
		log.Fatal(err)
	}

	if file, err = c.Open("state"); err != nil {
		log.Fatal(err)
	}
	state, err := io.ReadAll(file)
	if err := errors.Join(err, file.Close()); err != nil {
		log.Fatal(err)
	}
	fmt.Println(string(state))
	// Output: step 4000
}

// The client uses RDMA, and turns to TCP if that is absent or fails.
func ExampleDial() {
	urls := []string{"rdma://storage.example/jobs", "tcp://storage.example/jobs"}
	c, err := client.Dial(context.Background(), urls, client.Options{})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println("acknowledged data outlives", c.Stats().Survives)
	if err := c.Close(); err != nil {
		log.Fatal(err)
	}
}

// State that lives in a Buffer is saved without being copied.
func ExampleBuffer() {
	c, discard := scratch()
	defer discard()

	weights, err := client.NewBuffer(8 << 20)
	if err != nil {
		log.Fatal(err)
	}
	copy(weights.Bytes(), "the model")

	file, err := c.Create("weights")
	if err != nil {
		log.Fatal(err)
	}
	_, err = file.Write(weights.Bytes())
	if err := errors.Join(err, file.Close(), weights.Close()); err != nil {
		log.Fatal(err)
	}
	fmt.Println(c.Stats().UncopiedBytes>>20, "MiB without a copy")
	// Output: 8 MiB without a copy
}

// The functions of package io/fs work on the tree.
func ExampleClient_FS() {
	c, discard := scratch()
	defer discard()

	check(c.MkdirAll("job/step-1", 0o755))
	check(c.WriteFile("job/step-1/rank-0", []byte("state"), 0o644))
	check(c.Symlink("step-1", "job/current"))
	fmt.Println(fs.Glob(c.FS(), "job/*/rank-*"))
	// Output: [job/current/rank-0 job/step-1/rank-0] <nil>
}

// A lock keeps out every other File, on any node.
func ExampleFile_Lock() {
	c, discard := scratch()
	defer discard()

	leader, err := c.Create("leader")
	check(err)
	rival, err := c.Open("leader")
	check(err)
	check(leader.Lock(context.Background(), client.Exclusive))
	fmt.Println(rival.TryLock(client.Exclusive))
	check(leader.Close())
	fmt.Println(rival.TryLock(client.Exclusive))
	check(rival.Close())
	// Output:
	// false <nil>
	// true <nil>
}

// A job resumes from its last good checkpoint, and starts from zero only if it
// never had one.
func ExampleClient_Commit() {
	c, discard := served()
	defer discard()
	ctx := context.Background()

	for _, next := range []string{"job/step-1", "job/step-2"} {
		switch last, err := c.Latest(ctx, "job"); {
		case errors.Is(err, client.ErrNoCheckpoint):
			fmt.Println("starting from zero")
		case err != nil:
			log.Fatal(err)
		default:
			fmt.Println("resuming from", last)
		}
		check(c.MkdirAll(next, 0o755))
		check(c.WriteFile(next+"/state", []byte("weights"), 0o644))
		check(c.Commit(ctx, next))
	}

	listing, err := c.ListCheckpoints(ctx, "job")
	check(err)
	for _, checkpoint := range listing.Checkpoints {
		fmt.Println(checkpoint.Path, checkpoint.State, checkpoint.Bytes)
	}
	// Output:
	// starting from zero
	// resuming from job/step-1
	// job/step-1 committed 7
	// job/step-2 committed 7
}

// served returns a client of a server in this process.
func served() (c *client.Client, discard func()) {
	dir, err := os.MkdirTemp("", "example")
	check(err)
	medium, err := persist.OpenMedium(dir+"/store", 32<<20)
	check(err)
	check(persist.Format(medium, persist.FormatOptions{}))
	store, err := persist.Open(medium, persist.Options{})
	check(err)
	s, err := server.New(store, server.Config{})
	check(err)
	listener, err := s.Listen("shm://" + dir + "/sock")
	check(err)
	c, err = client.Dial(context.Background(), []string{listener.URL()}, client.Options{})
	check(err)
	return c, func() {
		check(errors.Join(c.Close(), listener.Close(), s.Close(), store.Close(), medium.Close(), os.RemoveAll(dir)))
	}
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
