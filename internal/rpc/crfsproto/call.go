package crfsproto

import (
	"context"
	"fmt"

	"github.com/crfs/crfs/internal/rpc/oncrpc"
	"github.com/crfs/crfs/internal/rpc/xdr"
	"github.com/crfs/crfs/internal/vfs"
)

// Call is one call to the CRFS program or the cluster program.
type Call struct {
	Proc          Proc
	Who           vfs.Cred
	Args, Results xdr.Message // either may be nil
	MaxResults    int         // if they may pass 400 bytes
	Changes       bool        // it must take effect exactly once

	Payload, Into []byte
	Filled        int // of Into, once answered
}

// Caller is a connection.
type Caller interface {
	Do(ctx context.Context, call *oncrpc.Call) (oncrpc.Reply, error)
}

// Send makes the call once, with a program's header before its arguments.
func (c *Call) Send(ctx context.Context, conn Caller, program uint32, header xdr.Message) error {
	args := xdr.Encoder(make([]byte, 0, 256))
	if header.Code(args); c.Args != nil {
		c.Args.Code(args)
	}
	message := oncrpc.Call{
		Procedure: oncrpc.Procedure{Program: program, Version: Version, Number: uint32(c.Proc)},
		Args:      args.Bytes(), Payload: c.Payload, MaxResults: max(4+c.MaxResults, MaxVerdictBytes),
	}
	if c.Into != nil {
		message.Into, message.PayloadAt = c.Into, DataAt
	}
	reply, err := conn.Do(ctx, &message)
	if err != nil {
		return err
	}
	c.Filled = reply.PayloadBytes
	results := xdr.Decoder(reply.Results)
	var verdict Verdict
	if verdict.Code(results); verdict.Err == nil && c.Results != nil {
		c.Results.Code(results)
	}
	if results.Err() != nil {
		return fmt.Errorf("the server's reply to CRFS procedure %d: %w", c.Proc, results.Err())
	}
	return verdict.Err
}
