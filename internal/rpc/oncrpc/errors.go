package oncrpc

import (
	"context"
	"errors"
	"fmt"
)

// ErrBadReply is wrapped by the error of a call whose reply cannot be used.
// The call may have run, and sending it again would not help.
var ErrBadReply = errors.New("the server's reply is unusable")

// Disconnected returns the error for a connection that ended for cause. Only
// the text of cause is kept: the errno of a socket, or the end of one caller's
// context, must not be taken for the outcome of someone's call.
func Disconnected(cause error) error {
	if errors.Is(cause, ErrDisconnected) {
		return cause
	}
	return fmt.Errorf("%w: %s", ErrDisconnected, cause.Error())
}

// Abandoned is the cause for closing a connection when a call's context ends.
func Abandoned(ctx context.Context) error {
	return fmt.Errorf("a call was abandoned: %w", context.Cause(ctx))
}

// Interrupted adds the end of a caller's context to the error of its call.
func Interrupted(ctx context.Context, err error) error {
	if ctx.Err() != nil && errors.Is(err, ErrDisconnected) {
		return fmt.Errorf("%w (%w)", context.Cause(ctx), ErrDisconnected)
	}
	return err
}

// Check returns why a call cannot be sent on any transport, or nil.
func (c *Call) Check(ctx context.Context) error {
	switch {
	case ctx.Err() != nil:
		return context.Cause(ctx)
	case max(len(c.Args), c.MaxResults) > MaxBodyBytes:
		return fmt.Errorf("arguments or results of %d bytes pass the limit of %d", max(len(c.Args), c.MaxResults), MaxBodyBytes)
	case max(len(c.Payload), len(c.Into)) > MaxPayloadBytes:
		return fmt.Errorf("a payload of %d bytes passes the limit of %d", max(len(c.Payload), len(c.Into)), MaxPayloadBytes)
	case len(c.Args)%4 != 0:
		return fmt.Errorf("arguments of %d bytes are not XDR", len(c.Args))
	case len(c.Into) > 0 && c.PayloadAt == nil:
		return errors.New("a call with Into needs PayloadAt")
	}
	return nil
}
