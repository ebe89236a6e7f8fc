package main

import (
	"bytes"
	"context"
	"hash/crc32"
	"io/fs"
	"os"
	"time"

	"github.com/crfs/crfs/client"
)

func save(c *client.Client, dir, state string) {
	check(c.MkdirAll(dir+"/ranks", 0o755))
	check(c.WriteFile(dir+"/ranks/0", []byte(state), 0o644))
}

func checkpoints(_ *host, job, tool *client.Client) {
	fails(errorOf(tool.Latest(ctx, "job")), client.ErrNoCheckpoint)
	save(job, "job/1", "one")
	check(tool.SetPolicy(ctx, "job", client.Policy{Keep: 5}))
	equal(must(job.Policy(ctx, "job")), client.Policy{Keep: 5})
	fails(errorOf(tool.Verify(ctx, "job/1")), client.ErrNotCommitted)
	check(job.Commit(ctx, "job/1"))
	fails(job.WriteFile("job/1/late", nil, 0o644), fs.ErrPermission)
	check(job.MkdirAll("job/1/ranks", 0o755))
	check(tool.WaitDrained(ctx, "job/1"))
	equal(must(tool.StatCheckpoint(ctx, "job/1")).State, client.Drained)
	equal(len(must(tool.Verify(ctx, "job/1"))), 0)
	sum := crc32.Checksum([]byte("one"), crc32.MakeTable(crc32.Castagnoli))
	equal(must(tool.Manifest(ctx, "job/1")), []client.CheckedFile{{Path: "ranks/0", Size: 3, Sum: sum}})

	check(job.Restore(ctx, "job/1", "job/work"))
	open := must(job.OpenFile("job/work/ranks/0", os.O_WRONLY|os.O_APPEND, 0))
	must(open.Write([]byte(", two")))
	fails(job.CommitWithin(ctx, "job/work", 0), client.ErrStillOpen)
	check(job.Snapshot(ctx, "job/work", "job/2"))
	equal(string(must(tool.ReadFile(must(tool.Latest(ctx, "job"))+"/ranks/0"))), "one, two")
	inUse := must(tool.FindLatest(ctx, "job", client.LatestOptions{SetAside: true})).InUse
	equal(inUse[0].Path, "job/work")
	check(open.Close())

	check(tool.Uncommit(ctx, "job/2"))
	listed := must(tool.ListCheckpoints(ctx, "job")).Checkpoints
	equal([]string{listed[0].Path, listed[1].Path, listed[2].Path}, []string{"job/1", "job/2", "job/work"})
	equal([]int64{listed[1].Files, listed[1].Bytes}, []int64{1, 8})
	equal(listed[1].State, client.Uncommitted)
	result := must(tool.FindLatest(ctx, "job", client.LatestOptions{SetAside: true}))
	equal(result.Path, "job/1")
	equal(must(tool.Stat(result.SetAside["job/work"])).IsDir(), true)
	check(tool.RemoveAll("job"))
	fails(errorOf(job.Stat("job")), fs.ErrNotExist)
}

func damage(h *host, _, c *client.Client) {
	const victim = "the bytes that will be spoiled"
	save(c, "job/1", "whole")
	check(c.Commit(ctx, "job/1"))
	save(c, "job/2", victim)
	check(c.Commit(ctx, "job/2"))
	equal(must(c.StatCheckpoint(ctx, "job/2")).State, client.Committed)
	fails(c.WaitDrained(ctx, "job/2"), client.ErrNoDrain)

	store := must(os.OpenFile(h.path, os.O_WRONLY, 0))
	must(store.WriteAt([]byte("T"), int64(bytes.Index(must(os.ReadFile(h.path)), []byte(victim)))))
	check(store.Close())

	equal(must(c.FindLatest(ctx, "job", client.LatestOptions{})).Path, "job/2")
	result := must(c.FindLatest(ctx, "job", client.LatestOptions{Verify: true}))
	equal(result.Path, "job/1")
	equal(result.Skipped[0].State, client.Damaged)
	damaged, err := c.Verify(ctx, "job/2")
	fails(err, client.ErrDamaged)
	equal(damaged[0].Path, "ranks/0")
	fails(c.Restore(ctx, "job/2", "work"), client.ErrDamaged)
	check(c.RemoveAll("job/1"))
	fails(errorOf(c.Latest(ctx, "job")), client.ErrAllDamaged)
}

func outage(h *host, tcp, shm *client.Client) {
	save(tcp, "job/1", "one")
	h.stop()
	for _, c := range []*client.Client{tcp, shm} {
		brief, cancel := context.WithTimeout(ctx, 10*time.Millisecond)
		fails(c.Commit(brief, "job/1"), context.DeadlineExceeded)
		cancel()
	}
	h.start()
	equal(string(must(tcp.ReadFile("job/1/ranks/0"))), "one")
	equal(must(shm.StatCheckpoint(ctx, "job/1")).State, client.Uncommitted)
}
