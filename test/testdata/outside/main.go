// Outside serves stores in the directory that it is given, and uses the whole
// Go API on them. It prints the name of each part that passes.
package main

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"reflect"

	"github.com/crfs/crfs/client"
	"github.com/crfs/crfs/persist"
	"github.com/crfs/crfs/server"
)

var (
	ctx   = context.Background()
	quiet = slog.New(slog.DiscardHandler)
)

func main() {
	for _, part := range []struct {
		name    string
		drained bool
		run     func(h *host, tcp, shm *client.Client)
	}{
		{"files", false, files}, {"locks", false, locks}, {"checkpoints", true, checkpoints},
		{"damage", false, damage}, {"outage", false, outage},
	} {
		dir := filepath.Join(os.Args[1], part.name)
		check(os.MkdirAll(dir+"/drain", 0o700))
		h := &host{path: dir + "/store", urls: []string{"tcp://127.0.0.1:0", "shm://" + dir + "/sock"}}
		h.config = server.Config{Logger: quiet, Exports: []server.Export{{NoRootSquash: true}}}
		if part.drained {
			h.config.Drain.Location = dir + "/drain"
		}
		h.start()
		tcp := must(client.Dial(ctx, h.urls[:1], client.Options{Logger: quiet}))
		shm := must(client.Dial(ctx, h.urls[1:], client.Options{Logger: quiet}))
		part.run(h, tcp, shm)
		check(errors.Join(tcp.Close(), shm.Close()))
		h.stop()
		check(os.RemoveAll(dir))
		fmt.Println(part.name)
	}
}

// host is a server that can be stopped, and started again at the same URLs.
type host struct {
	path   string
	urls   []string
	config server.Config
	stop   func()
}

func (h *host) start() {
	medium := must(persist.OpenMedium(h.path, 32<<20))
	store, err := persist.Open(medium, persist.Options{})
	if errors.Is(err, persist.ErrBlank) {
		check(persist.Format(medium, persist.FormatOptions{}))
		store, err = persist.Open(medium, persist.Options{})
	}
	check(err)
	s := must(server.New(store, h.config))
	tcp, shm := must(s.Listen(h.urls[0])), must(s.Listen(h.urls[1]))
	h.urls = []string{tcp.URL(), shm.URL()}
	h.stop = func() { check(errors.Join(tcp.Close(), shm.Close(), s.Close(), store.Close(), medium.Close())) }
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func errorOf[T any](_ T, err error) error { return err }

func fails(err, want error) {
	if !errors.Is(err, want) {
		panic(fmt.Sprintf("got the error %v, want %v", err, want))
	}
}

func equal[T any](got, want T) {
	if !reflect.DeepEqual(got, want) {
		panic(fmt.Sprintf("got %v, want %v", got, want))
	}
}
