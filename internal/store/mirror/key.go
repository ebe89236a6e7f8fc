package mirror

import (
	"context"
	"crypto/hmac"
	"crypto/sha256"
	"errors"

	"github.com/crfs/crfs/internal/rpc/oncrpc"
	"github.com/crfs/crfs/internal/rpc/xdr"
)

// Each server challenges the other on every connection that it makes. That
// covers those that it accepts too, since a hello counts only once it is vouched for.

// proof is a MAC, under the cluster key, of a challenge and of a copy's name.
// A server that has no key answers with zeros.
type proof struct {
	nonce, node ID
	mac         [sha256.Size]byte
}

func (p *proof) Code(c *xdr.Codec) {
	p.nonce.Code(c)
	p.node.Code(c)
	c.Fixed(p.mac[:])
}

// The purposes of a proof.
const asking, answering = "mirror asks", "mirror answers"

func (c *Copy) sign(purpose string, nonce, node ID) proof {
	mac := hmac.New(sha256.New, c.options.Key)
	mac.Write(append(append([]byte(purpose+"\x00"), nonce[:]...), node[:]...))
	return proof{nonce, node, [sha256.Size]byte(mac.Sum(nil))}
}

func (c *Copy) accepts(purpose string, nonce ID, p proof) bool {
	want := c.sign(purpose, nonce, p.node)
	return hmac.Equal(want.mac[:], p.mac[:])
}

var (
	errAnotherKey = errors.New("the two servers have different cluster keys: give both the same --cluster-key-file")
	errKeyGone    = errors.New("the other server cannot prove the cluster key, which it did before: give it --cluster-key-file, or check who answers at --mirror")
)

// answer serves procProve. A stranger gets no MAC to guess the key from.
func (c *Copy) answer(challenge proof) (proof, error) {
	switch {
	case len(c.options.Key) == 0:
		return proof{}, nil
	case !c.accepts(asking, challenge.nonce, challenge):
		return proof{}, errAnotherKey
	}
	return c.sign(answering, challenge.nonce, c.Label().Node), nil
}

// dial connects to the other server, and has it prove the key.
func (c *Copy) dial(ctx context.Context) (oncrpc.Conn, error) {
	conn, err := c.options.Dial(ctx)
	if err != nil || len(c.options.Key) == 0 {
		return conn, err
	}
	if err := c.challenge(ctx, conn); err != nil {
		_ = conn.Close() // err says more
		return nil, err
	}
	return conn, nil
}

// challenge lets a server without a key pass until one has proved it, so that
// a pair can be upgraded, or given its key, one server at a time.
func (c *Copy) challenge(ctx context.Context, conn oncrpc.Conn) error {
	label := c.Label()
	asked, answer := c.sign(asking, NewID(), label.Node), proof{}
	err := exchange(ctx, conn, &oncrpc.Call{}, procProve, &asked, &answer)
	if refusal, ok := errors.AsType[oncrpc.Refusal](err); ok && refusal.Code == oncrpc.ProcedureUnavailable {
		err = nil
	}
	switch keyless := (answer == proof{}); {
	case err != nil:
		return err
	case keyless && label.Keyed:
		return errKeyGone
	case keyless:
		c.warnKeyless.Do(func() {
			c.options.Logger.Warn("the other server has no cluster key, so only its address says who it is")
		})
		return nil
	case !c.accepts(answering, asked.nonce, answer):
		return errAnotherKey
	case answer.node == label.Node:
		return errSelf // or someone who has put the challenge to this very server
	}
	return c.noteFailure(c.Relabel(func(l *Label) { l.Keyed = true }))
}

// ask makes one call on a connection of its own.
func (c *Copy) ask(ctx context.Context, number uint32, args, results xdr.Message) error {
	conn, err := c.dial(ctx)
	if err != nil {
		return err
	}
	defer func() { _ = conn.Close() }() // the answer is in
	return exchange(ctx, conn, &oncrpc.Call{}, number, args, results)
}
