package pathbench

import (
	"errors"
	"io"
	"os"

	"golang.org/x/sys/unix"
)

// SocketRoundTrip times a byte there and back, between two threads that block.
func SocketRoundTrip(count int) (micros float64, err error) {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return 0, err
	}
	near, far := os.NewFile(uintptr(fds[0]), "near"), os.NewFile(uintptr(fds[1]), "far")
	echoed := make(chan error)
	go func() {
		_, err := io.Copy(struct{ io.Writer }{far}, struct{ io.Reader }{far}) // plain reads and writes, no splice
		echoed <- errors.Join(err, far.Close())
	}()
	var message [1]byte
	micros, err = medianMicros(count, func() error {
		if _, err := near.Write(message[:]); err != nil {
			return err
		}
		_, err := near.Read(message[:])
		return err
	})
	return micros, errors.Join(err, near.Close(), <-echoed)
}
