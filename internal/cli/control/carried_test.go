package control

import (
	"bytes"
	"context"
	"encoding/base64"
	"encoding/gob"
	"errors"
	"fmt"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/crfs/crfs/internal/vfs"
)

var (
	anyRoute = Command[bool, string]{Name: "any", ReadOnly: func(reads bool) bool { return reads }}
	someone  = vfs.Origin{UID: 7, Cred: func() vfs.Cred { return vfs.Cred{UID: 7} }}
)

// carrier has no socket, and runs both commands with serve.
func carrier(t *testing.T, serve func(context.Context, Caller, bool) (string, error)) *Server {
	s := NewServer(true)
	s.life, s.present = t.Context(), func() bool { return true }
	anyRoute.Handle(s, serve)
	nameCommand.Handle(s, serve)
	return s
}

func step(s *Server, from vfs.Origin, name string) ([]byte, syscall.Errno) {
	into := make([]byte, 4096)
	length, errno := s.GetXattr(from, reservedPrefix+name, into)
	return into[:length], errno
}

// begin starts a call, and lets it run as far as it can.
func begin(t *testing.T, s *Server, id, command string, request bool) {
	t.Helper()
	var message bytes.Buffer
	out := gob.NewEncoder(&message)
	err := errors.Join(out.Encode(command), out.Encode(request))
	_, opened := step(s, someone, id+".open")
	_, sent := step(s, someone, id+".send."+base64.RawURLEncoding.EncodeToString(message.Bytes()))
	if _, asked := step(s, someone, id+".receive"); err != nil || opened != 0 || sent != 0 || asked != syscall.EAGAIN {
		t.Fatalf("call %s: %v, %d, %d, %d", id, err, opened, sent, asked)
	}
	synctest.Wait()
}

func TestTheMountCarriesOnlyWhatItMay(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := carrier(t, func(context.Context, Caller, bool) (string, error) { return "ran", nil })
		for _, c := range []struct {
			command string
			reads   bool
			want    syscall.Errno
		}{{"any", true, 0}, {"any", false, syscall.EROFS}, {"name", true, syscall.EPERM}} {
			begin(t, s, "x", c.command, c.reads)
			if reply, errno := step(s, vfs.Origin{UID: 8}, "x.receive"); errno == 0 {
				t.Errorf("another user got %q", reply)
			}
			var got outcome
			reply, _ := step(s, someone, "x.receive")
			if err := gob.NewDecoder(bytes.NewReader(reply)).Decode(&got); err != nil || got.Errno != c.want {
				t.Errorf("%+v gave %+v, %v", c, got, err)
			}
		}
		for _, c := range []struct {
			name string
			want syscall.Errno
		}{
			{"", syscall.ETIMEDOUT}, {"y.open", 0}, {"y.open", syscall.EINVAL}, {"y.writable", syscall.EINVAL},
			{"y.send.?", syscall.EINVAL}, {"y.send.AAAA", 0}, {"y.receive", syscall.EAGAIN}, {"y.receive", syscall.EPROTO},
		} {
			if _, errno := step(s, someone, c.name); errno != c.want {
				t.Errorf("%q gave %v, want %v", c.name, errno, c.want)
			}
			synctest.Wait()
		}
	})
}

func TestSilentCallersAreHungUpOnAndMakeRoom(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := carrier(t, func(ctx context.Context, _ Caller, _ bool) (string, error) { <-ctx.Done(); return "", ctx.Err() })
		for id := range maxCalls {
			begin(t, s, fmt.Sprint(id), "any", true)
		}
		if _, errno := step(s, someone, "more.open"); errno != syscall.EAGAIN {
			t.Errorf("one call too many gave %v", errno)
		}
		for range 3 {
			time.Sleep(silenceTimeout / 2)
			if _, errno := step(s, someone, "0.receive"); errno != syscall.EAGAIN {
				t.Fatalf("a caller that kept asking got %v", errno)
			}
		}
		synctest.Wait()
		if len(s.carried.byKey) != 1 {
			t.Errorf("%d calls remain", len(s.carried.byKey))
		}
	})
}
