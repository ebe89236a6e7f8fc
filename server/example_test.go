package server_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"

	"github.com/crfs/crfs/client"
	"github.com/crfs/crfs/persist"
	"github.com/crfs/crfs/server"
)

// A program formats a store and serves it itself.
func ExampleServer_Listen() {
	check := func(err error) {
		if err != nil {
			log.Fatal(err)
		}
	}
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

	c, err := client.Dial(context.Background(), []string{listener.URL()}, client.Options{})
	check(err)
	check(c.WriteFile("greeting", []byte("hello"), 0o644))
	greeting, err := c.ReadFile("greeting")
	check(err)
	fmt.Println(string(greeting))

	check(errors.Join(c.Close(), listener.Close(), s.Close(), store.Close(), medium.Close(), os.RemoveAll(dir)))
	// Output: hello
}
