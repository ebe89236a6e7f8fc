package e2e

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/signal"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/internal/testenv/rig"
)

func TestACheckpointOutlivesThePrimaryAndItsStore(t *testing.T) {
	t.Parallel()
	c, data := newSite(t), testenv.Bytes(1, 48<<20)
	writer, reader := c.mounts[0], c.mounts[1]
	check(t, os.WriteFile(writer.Path("earlier"), data[:1<<20], 0o644))
	file, err := os.Create(writer.Path("checkpoint"))
	check(t, err)
	defer func() { _ = file.Close() }() // again, if the test ends early
	check(t, syscall.Flock(int(file.Fd()), syscall.LOCK_EX))

	var killed time.Time
	for offset := 0; offset < len(data); offset += 1 << 20 {
		if offset == len(data)/2 {
			c.primary.Destroy()
			killed = time.Now()
		}
		_, err := file.Write(data[offset:][:1<<20])
		check(t, err)
	}
	check(t, file.Sync())
	t.Logf("the checkpoint was durable %v after the primary was killed", time.Since(killed))

	rival, err := os.Open(reader.Path("checkpoint"))
	check(t, err)
	if err := syscall.Flock(int(rival.Fd()), syscall.LOCK_EX|syscall.LOCK_NB); !errors.Is(err, syscall.EWOULDBLOCK) {
		t.Errorf("taking a lock that was held across the failover gave %v", err)
	}
	check(t, errors.Join(rival.Close(), file.Close()))
	expectFile(t, reader.Path("checkpoint"), data)

	// The lost server returns empty, catches up, and then holds the only copy.
	c.primary.Restart()
	c.settle()
	c.primary.Stop()
	check(t, os.Remove(c.primary.Store))
	expectFile(t, reader.Path("earlier"), data[:1<<20])
	expectFile(t, reader.Path("checkpoint"), data)
}

// contest has both clients race to create the same numbered files. Two servers
// that both acknowledged would let both win a number, or lose a winner's file.
//
// Each is a process of its own. Every exec by this one would flush a file held
// here, so the command that heals a partition would wait for it to heal.
type contest struct {
	site        *site
	contestants [2]*rig.Process
}

// contestantVariable has the test binary compete as the client that it names.
const contestantVariable = "_CRFS_CONTESTANT"

func contestEntry(client, number int) []byte { return testenv.Bytes(uint64(2*number+client), 3000) }

// compete prints "won" or "lost" for each number in turn, until SIGTERM.
func compete(client int, dir string) error {
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	defer stop()
	for number := 0; ctx.Err() == nil; number++ {
		file, err := os.OpenFile(fmt.Sprint(dir, "/", number), os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o644)
		if errors.Is(err, fs.ErrExist) {
			fmt.Println("lost")
			continue
		} else if err != nil {
			return err
		}
		_, err = file.Write(contestEntry(client, number))
		if err = errors.Join(err, file.Close()); err != nil {
			return err
		}
		fmt.Println("won")
		time.Sleep(20 * time.Millisecond)
	}
	return nil
}

func startContest(c *site) *contest {
	self, err := os.Executable()
	check(c.t, err)
	game := &contest{site: c}
	for client, mount := range c.mounts {
		game.contestants[client] = rig.Launch{Env: []string{fmt.Sprint(contestantVariable, "=", client)}}.Start(c.t, self, mount.Dir)
	}
	c.t.Cleanup(func() { // a call that waits for a server outlasts SIGKILL
		for _, mount := range c.mounts {
			mount.Kill()
		}
	})
	return game
}

func (g *contest) answers(client int) int {
	g.site.t.Helper()
	contestant := g.contestants[client]
	count := strings.Count(contestant.Log(), "\n")
	if !contestant.Running() {
		g.site.t.Fatalf("client %d: %s", client, contestant.Wait().Stderr)
	}
	return count
}

func (g *contest) awaitAnswers(clients ...int) {
	g.site.t.Helper()
	for _, client := range clients {
		goal := g.answers(client) + 10
		rig.Eventually(g.site.t, fmt.Sprintf("client %d gets answers", client), func() bool { return g.answers(client) >= goal })
	}
}

// requireSilence fails if a client finishes more than the step that it was on.
func (g *contest) requireSilence(client int, during func()) {
	g.site.t.Helper()
	before := g.answers(client)
	during()
	time.Sleep(time.Second)
	if got := g.answers(client) - before; got > 1 {
		g.site.t.Fatalf("client %d got %d answers from a server that had no right to give them", client, got)
	}
}

func (g *contest) judge() {
	t := g.site.t
	for _, contestant := range g.contestants {
		contestant.Stop()
	}
	// Only the mirror is left to answer, so both copies are judged.
	for _, last := range []bool{false, true} {
		if last {
			g.site.primary.Stop()
		}
		for client, contestant := range g.contestants {
			for number, answer := range strings.Fields(contestant.Wait().Stdout) {
				if answer == "won" {
					expectFile(t, g.site.mounts[1-client].Path(fmt.Sprint(number)), contestEntry(client, number))
				}
			}
		}
	}
}

func TestPartitionsAndPausesNeverGiveTwoPrimaries(t *testing.T) {
	t.Parallel()
	promoted := func(c *site) { rig.Eventually(c.t, "the mirror is promoted", c.mirror.isPrimary) }
	for name, disturb := range map[string]func(*site, *contest){
		"primary from mirror": func(c *site, game *contest) {
			c.cut(c.primary.host, c.mirror.host)
			c.primary.awaitNews(c.t, "running degraded")
			game.awaitAnswers(0, 1)
			rig.Eventually(c.t, "crfs stats says that the mirror is stale", func() bool { // it leaves out a slow server
				return strings.Contains(c.clients[0].Must(c.t, "crfs", "stats", "--interval=1ms", c.mounts[0].Dir), "stale")
			})
			c.primary.Kill()
			game.requireSilence(0, func() { c.mirror.awaitLog(c.t, "etcd has this copy as stale") })
			c.primary.Restart()
		},
		"primary from etcd": func(c *site, game *contest) {
			c.cut(c.primary.host, c.etcd)
			promoted(c)
			game.awaitAnswers(0, 1)
		},
		"primary and a client from the rest": func(c *site, game *contest) {
			c.cut(c.clients[0], c.mirror.host)
			c.cut(c.primary.host, c.mirror.host, c.etcd, c.clients[1])
			promoted(c)
			game.requireSilence(0, func() { game.awaitAnswers(1) })
		},
		"both servers from etcd": func(c *site, game *contest) {
			c.cut(c.etcd, c.primary.host, c.mirror.host)
			c.primary.awaitNews(c.t, "no longer the primary")
			game.requireSilence(0, func() {})
		},
		"a client from the primary": func(c *site, game *contest) {
			c.cut(c.clients[0], c.primary.host)
			game.requireSilence(0, func() { game.awaitAnswers(1) })
		},
		"primary paused past its lease": func(c *site, game *contest) {
			c.cut(c.clients[0], c.mirror.host)
			c.primary.Signal(syscall.SIGSTOP)
			promoted(c)
			game.awaitAnswers(1)
			game.requireSilence(0, func() {
				c.primary.Signal(syscall.SIGCONT)
				c.primary.awaitNews(c.t, "no longer the primary")
			})
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			c := newSite(t, "--failover-timeout", "3s")
			game := startContest(c)
			game.awaitAnswers(0, 1)
			c.settle() // a stall may have swapped the roles
			disturb(c, game)
			c.heal()
			game.awaitAnswers(0, 1)
			c.settle()
			game.judge()
		})
	}
}
