package control

import (
	"context"
	"encoding/gob"
	"errors"
	"fmt"
	"io"
	"net"
	"reflect"
	"sync"
	"syscall"
	"time"

	"github.com/crfs/crfs/internal/sys/chans"
	"github.com/crfs/crfs/internal/sys/peercred"
)

const (
	maxCalls        = 256
	maxRequestBytes = 1 << 20
	socketTimeout   = 10 * time.Second
)

// Server answers the commands for one mount or store.
type Server struct {
	outdated    string // the format of why it refuses an unknown command
	strangers   string // why it refuses other users
	allowOthers bool
	handlers    map[string]handler

	listener *net.UnixListener
	owner    uint32
	present  func() bool
	calls    sync.WaitGroup
	life     context.Context
	stop     context.CancelFunc
	carried  carriedCalls
}

// handler decodes a request, and returns the function that runs it.
type handler func(in *gob.Decoder) (answer, error)

type answer func(context.Context, Caller, *gob.Encoder) error

// NewServer returns a server that admits root and the mount's owner, and every
// other user if allowOthers is set.
func NewServer(allowOthers bool) *Server {
	return &Server{
		outdated: "this mount does not offer %q; mount it again with this version of crfs", allowOthers: allowOthers,
		strangers: "this mount belongs to another user, and lacks --allow-other", handlers: map[string]handler{},
	}
}

// NewStoreServer returns a server for an address of [Store]. It admits root and this process's user.
func NewStoreServer() *Server {
	return &Server{
		outdated:  "the running server does not offer %q; restart it with this version of crfsd",
		strangers: "the server takes commands only from root and its own user", handlers: map[string]handler{},
	}
}

// Handle has s answer the command with serve. Call it before Listen. The
// context ends when the caller hangs up or the server closes.
func (c Command[Request, Response]) Handle(s *Server, serve func(context.Context, Caller, Request) (Response, error)) {
	s.handlers[c.Name] = func(in *gob.Decoder) (answer, error) {
		var request Request
		err := in.Decode(&request)
		return func(ctx context.Context, caller Caller, out *gob.Encoder) error {
			if err := c.admit(caller, request); err != nil {
				return out.Encode(c.pack(err))
			}
			response, err := serve(ctx, caller, request)
			if err != nil {
				return out.Encode(c.pack(err))
			}
			return errors.Join(out.Encode(outcome{}), out.Encode(&response))
		}, err
	}
}

func (c Command[Request, _]) admit(caller Caller, request Request) error {
	switch {
	case caller.Entry == nil:
		return nil
	case c.ReadOnly == nil:
		return fmt.Errorf("%q cannot be sent through the mount: %w", c.Name, syscall.EPERM)
	case !caller.writable && !c.ReadOnly(request):
		return syscall.EROFS
	}
	return nil
}

// Listen starts to answer for mount. Once present is false it turns new calls
// away, since they are meant for a later mount with the same device number.
func (s *Server) Listen(mount Mount, present func() bool) (err error) {
	if s.listener, err = listen(mount); err != nil {
		return fmt.Errorf("open the control socket of %s: %w", mount.Dir, err)
	}
	s.life, s.stop = context.WithCancel(context.Background())
	s.owner, s.present = mount.owner, present
	s.calls.Go(func() { s.accept(s.life) })
	return nil
}

// Close stops listening, and gives the calls in progress a moment to answer.
func (s *Server) Close() error {
	s.stop()
	err := s.listener.Close()
	answered := make(chan struct{})
	go func() { s.calls.Wait(); close(answered) }()
	chans.Sleep(answered, socketTimeout)
	return err
}

func (s *Server) accept(ctx context.Context) {
	slots := make(chan struct{}, maxCalls)
	for ctx.Err() == nil {
		conn, err := s.listener.AcceptUnix()
		if err != nil {
			time.Sleep(10 * time.Millisecond) // out of descriptors, or closing
			continue
		}
		slots <- struct{}{}
		s.calls.Go(func() {
			// A caller that cannot be answered learns that from the hang-up.
			_ = s.answerSocket(ctx, conn)
			_ = conn.Close()
			<-slots
		})
	}
}

func (s *Server) answerSocket(ctx context.Context, conn *net.UnixConn) error {
	who, err := peercred.Of(conn)
	if err = errors.Join(err, conn.SetReadDeadline(time.Now().Add(socketTimeout))); err != nil {
		return err
	}
	run, err := s.receive(Caller{Cred: who}, io.LimitReader(conn, maxRequestBytes))
	if err = errors.Join(err, conn.SetReadDeadline(time.Time{})); err != nil {
		return err
	}
	ctx, hungUp := context.WithCancel(ctx)
	go func() {
		_, _ = conn.Read(make([]byte, 1)) // nothing follows the request but the end
		hungUp()
	}()
	return run(ctx, Caller{Cred: who}, gob.NewEncoder(conn))
}

// receive reads a call, and returns what runs or refuses it.
func (s *Server) receive(caller Caller, request io.Reader) (answer, error) {
	var name string
	in := gob.NewDecoder(request)
	if err := in.Decode(&name); err != nil {
		return nil, err
	}
	decode, known := s.handlers[name]
	if !known {
		message := fmt.Sprintf(s.outdated, name)
		return refuse(outcome{Message: message}), in.DecodeValue(reflect.Value{})
	}
	run, err := decode(in)
	switch {
	case !s.present():
		run = refuse(outcome{Message: "the mount is gone", Gone: true})
	case !s.allowOthers && caller.UID != 0 && caller.UID != s.owner:
		run = refuse(outcome{Message: s.strangers, Errno: syscall.EACCES})
	}
	return run, err
}

func refuse(why outcome) answer {
	return func(_ context.Context, _ Caller, out *gob.Encoder) error { return out.Encode(why) }
}
