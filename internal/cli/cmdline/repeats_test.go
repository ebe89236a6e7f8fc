package cmdline

import (
	"errors"
	"log/slog"
	"os"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/urfave/cli/v2"
)

// summarised returns a logger, and a check of what it has written since the last check.
func summarised(t *testing.T) (*slog.Logger, *repeats, func(lines ...string)) {
	text, counts := new(strings.Builder), new(repeats)
	plain := slog.NewTextHandler(text, &slog.HandlerOptions{ReplaceAttr: func(_ []string, attr slog.Attr) slog.Attr {
		if attr.Value.Kind() == slog.KindTime || attr.Key == slog.LevelKey {
			return slog.Attr{}
		}
		return attr
	}})
	return slog.New(summariser{Handler: plain, repeats: counts}), counts, func(lines ...string) {
		t.Helper()
		synctest.Wait()
		counts.mu.Lock()
		defer counts.mu.Unlock()
		if got, want := strings.TrimSpace(text.String()), strings.Join(lines, "\n"); got != want {
			t.Errorf("logged:\n%s\nwant:\n%s", got, want)
		}
		text.Reset()
	}
}

func TestARepeatedWarningIsLoggedOnceAndThenCounted(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		log, counts, expect := summarised(t)
		warn := func(times int) {
			for range times {
				log.With("job", 1).Warn("away", "error", errors.New("gone"))
			}
		}
		const line = "msg=away job=1 error=gone"
		warn(2506)
		expect(line)
		time.Sleep(summaryInterval)
		expect(line + " repeated=2505")
		warn(1)
		time.Sleep(3 * summaryInterval)
		expect(line + " repeated=1")
		warn(3)
		counts.close()
		warn(2)
		expect(line, line+" repeated=2", line, line)
	})
}

func TestOnlyIdenticalWarningsAreHeldBack(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		log, counts, expect := summarised(t)
		log.Warn("a", "n", 1)
		log.Error("a", "n", 1)
		log.Warn("a", "n", 2)
		log.With("m", 1).Warn("a", "n", 1)
		log.WithGroup("g").Warn("a", "n", 1)
		log.Info("b")
		log.Info("b")
		expect("msg=a n=1", "msg=a n=1", "msg=a n=2", "msg=a m=1 n=1", "msg=a g.n=1", "msg=b", "msg=b")

		var lines []string
		for n := range 2 * maxRepeats {
			name := strings.Repeat("c", n+1)
			log.Warn(name)
			lines = append(lines, "msg="+name)
		}
		if expect(lines...); len(counts.byHash) > maxRepeats {
			t.Errorf("%d records are held", len(counts.byHash))
		}
	})
}

func TestAProgramLogsItsCountsBeforeItExits(t *testing.T) {
	stderr, err := os.Create(t.TempDir() + "/log")
	if err != nil {
		t.Fatal(err)
	}
	defer func(before *os.File) { os.Stderr = before }(os.Stderr)
	os.Stderr = stderr
	code := Run(&cli.App{Commands: []*cli.Command{{Name: "fail", Flags: LogFlags(), Action: func(c *cli.Context) error {
		log, err := Logger(c)
		for range 5 {
			log.Warn("again")
		}
		return errors.Join(err, errors.New("failed"))
	}}}}, []string{"program", "fail", "--log-json"})
	text, err := os.ReadFile(stderr.Name())
	if err = errors.Join(err, stderr.Close()); err != nil || code != 1 || strings.Count(string(text), "again") != 2 || !strings.Contains(string(text), `"repeated":4`) {
		t.Errorf("status %d, %v, and the log:\n%s", code, err, text)
	}
}
