package offheap

import (
	"errors"
	"fmt"
	"runtime/debug"
)

// ErrFault means that mapped memory could not be touched: it is poisoned, or
// its file was cut short, or the filesystem had no room for a page.
var ErrFault = errors.New("memory fault on the medium")

// Guard runs touch, and turns a SIGBUS that it raises into [ErrFault]. A fault
// unwinds touch like a panic, so it should take no locks. Goroutines that it
// starts are not covered.
func Guard(touch func()) (err error) {
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		switch cause := recover().(type) {
		case nil:
		case interface{ Addr() uintptr }:
			err = fmt.Errorf("%w at address %#x", ErrFault, cause.Addr())
		default:
			panic(cause)
		}
	}()
	touch()
	return nil
}
