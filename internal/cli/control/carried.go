package control

import (
	"bytes"
	"context"
	"encoding/base64"
	"encoding/gob"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/crfs/crfs/internal/vfs"
)

// silenceTimeout is how long a caller may stop asking before it counts as gone.
const silenceTimeout = 30 * time.Second

// carriedCalls is the calls that are coming through the mount.
type carriedCalls struct {
	mu    sync.Mutex // also guards each call
	byKey map[callKey]*carriedCall
}

// callKey keeps a call to the user and the directory that opened it.
type callKey struct {
	id    string
	uid   uint32
	entry vfs.Handle
}

type carriedCall struct {
	request  bytes.Buffer
	reply    *bytes.Buffer // nil until the call has run
	writable bool
	hangUp   context.CancelFunc // nil until the call has started
	silence  *time.Timer
	silent   bool
}

func parseStep(from vfs.Origin, name string) (key callKey, step string) {
	id, step, _ := strings.Cut(strings.TrimPrefix(name, reservedPrefix), ".")
	return callKey{id, from.UID, from.Entry}, step
}

// GetXattr answers, without waiting, for a name that IsReserved.
func (s *Server) GetXattr(from vfs.Origin, name string, into []byte) (int, syscall.Errno) {
	key, step := parseStep(from, name)
	s.carried.mu.Lock()
	defer s.carried.mu.Unlock()
	call := s.carried.byKey[key]
	switch {
	case call == nil && step == stepOpen:
		return 0, s.carried.open(key)
	case call == nil || call.silent:
		return 0, syscall.ETIMEDOUT
	}
	call.silence.Reset(silenceTimeout)
	if text, ok := strings.CutPrefix(step, stepSend+"."); ok && call.hangUp == nil {
		return 0, call.add(text)
	}
	switch {
	case step != stepReceive || len(into) == 0:
		return 0, syscall.EINVAL
	case call.hangUp == nil:
		s.start(key, call, Caller{from.Cred(), &from.Entry, call.writable})
	}
	if call.reply == nil {
		return 0, syscall.EAGAIN
	}
	length := copy(into, call.reply.Next(len(into)))
	if call.reply.Len() == 0 {
		call.silence.Stop()
		delete(s.carried.byKey, key)
	}
	if length == 0 {
		return 0, syscall.EPROTO
	}
	return length, 0
}

// SetXattr answers, without waiting, for a name that IsReserved.
func (s *Server) SetXattr(from vfs.Origin, name string) syscall.Errno {
	key, step := parseStep(from, name)
	s.carried.mu.Lock()
	defer s.carried.mu.Unlock()
	call := s.carried.byKey[key]
	if call == nil || step != stepWritable {
		return syscall.EINVAL
	}
	call.writable = true
	return 0
}

func (c *carriedCalls) open(key callKey) syscall.Errno {
	if len(c.byKey) >= maxCalls {
		return syscall.EAGAIN
	}
	if c.byKey == nil {
		c.byKey = map[callKey]*carriedCall{}
	}
	call := new(carriedCall)
	c.byKey[key] = call
	call.silence = time.AfterFunc(silenceTimeout, func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		if call.silent = true; call.hangUp != nil && call.reply == nil {
			call.hangUp() // it keeps its place until it has ended
		} else if c.byKey[key] == call {
			delete(c.byKey, key)
		}
	})
	return 0
}

func (c *carriedCall) add(text string) syscall.Errno {
	piece, err := base64.RawURLEncoding.DecodeString(text)
	switch {
	case err != nil:
		return syscall.EINVAL
	case c.request.Len()+len(piece) > maxRequestBytes:
		return syscall.E2BIG
	}
	c.request.Write(piece)
	return 0
}

func (s *Server) start(key callKey, call *carriedCall, caller Caller) {
	ctx, hangUp := context.WithCancel(s.life)
	call.hangUp = hangUp
	go func() {
		defer hangUp()
		reply := new(bytes.Buffer)
		run, err := s.receive(caller, &call.request)
		if err == nil {
			err = run(ctx, caller, gob.NewEncoder(reply))
		}
		if err != nil {
			reply.Reset() // the caller gets EPROTO
		}
		s.carried.mu.Lock()
		defer s.carried.mu.Unlock()
		if call.reply = reply; call.silent {
			delete(s.carried.byKey, key)
		}
	}()
}
