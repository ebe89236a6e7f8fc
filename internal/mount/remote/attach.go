package remote

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/crfs/crfs/internal/rpc/crfsproto"
	"github.com/crfs/crfs/internal/rpc/link"
	"github.com/crfs/crfs/internal/rpc/oncrpc"
	"github.com/crfs/crfs/internal/rpc/transfer"
	"github.com/crfs/crfs/internal/sys/release"
	"github.com/crfs/crfs/internal/vfs"
)

// attachment is a connection and what was agreed on it.
type attachment struct {
	conn  *link.Conn
	terms crfsproto.Attached
	data  *transfer.Conn
}

func (at *attachment) session() uint64 { return at.terms.Ticket.Session }

func (at *attachment) lease() time.Duration {
	return time.Duration(max(at.terms.LeaseMillis, 1)) * time.Millisecond
}

// prepare binds a new connection to the session, and brings the server's idea
// of the session up to date before any other call can use it.
func (fs *FS) prepare(ctx context.Context, conn *link.Conn) error {
	fs.reclaiming.Lock()
	defer fs.reclaiming.Unlock()
	at := &attachment{conn: conn}
	if err := fs.attach(ctx, at); err != nil {
		return err
	}
	var err error
	if at.data, err = transfer.New(conn, at.terms, fs.options.transfer(), &fs.counters.Counters, attempt{attachment: at}.sendStep); err != nil {
		if fs.attached.Load() == nil {
			fs.root, fs.ticket = "", crfsproto.Ticket{}
			return errors.Join(err, at.send(ctx, stamp{}, &call{Proc: crfsproto.ProcDetach}))
		}
		fs.log.Warn("going on without direct placement", "url", conn.URL.String(), "why", err)
	}
	if err := fs.restore(ctx, at); err != nil {
		return err
	}
	fs.attached.Store(at)
	return nil
}

// attach resumes the session, or else starts one.
func (fs *FS) attach(ctx context.Context, at *attachment) error {
	err := fs.greet(ctx, at)
	if !errors.Is(err, vfs.ErrSessionLost) || fs.ticket.Session == 0 || fs.life.Err() != nil {
		return err
	}
	fs.log.Error("the server gave this client up; files that were written or locked now fail, and a new session starts", "url", at.conn.URL.String())
	fs.counters.sessionsLost.Add(1)
	fs.ticket = crfsproto.Ticket{}
	fs.forgetSession()
	return fs.greet(ctx, at)
}

// greet exchanges HELLO and ATTACH.
func (fs *FS) greet(ctx context.Context, at *attachment) error {
	hello := crfsproto.Hello{Export: at.conn.URL.Export}
	rand.Read(hello.Nonce[:])
	var challenge crfsproto.Challenge
	if err := at.send(ctx, stamp{}, &call{Proc: crfsproto.ProcHello, Args: &hello, Results: &challenge}); err != nil {
		return fs.explainRefusal(err)
	}
	if err := fs.checkChallenge(challenge); err != nil {
		return err
	}
	key, args := fs.options.Key, crfsproto.Attach{Resume: fs.ticket, Offered: crfsproto.KnownFeatures}
	args.Client.Version = release.Name()
	args.Client.Host, _ = os.Hostname() // without one, the server shows the address
	if challenge.NeedsKey {
		args.Proof = crfsproto.Prove(key, crfsproto.ClientRole, hello, challenge.Nonce)
	}
	var terms crfsproto.Attached
	if err := at.send(ctx, stamp{}, &call{Proc: crfsproto.ProcAttach, Args: &args, Results: &terms, MaxResults: 128 + crfsproto.MaxText}); err != nil {
		return err
	}
	if challenge.NeedsKey && !crfsproto.Prove(key, crfsproto.ServerRole, hello, challenge.Nonce).Equal(terms.Proof) {
		return errors.New("the server could not prove that it holds the key; check the URL")
	}
	if fs.root == "" {
		fs.root = challenge.Root
	}
	at.terms, fs.ticket = terms, terms.Ticket
	return nil
}

func (fs *FS) checkChallenge(challenge crfsproto.Challenge) error {
	switch hasKey := len(fs.options.Key) > 0; {
	case challenge.NeedsKey && !hasKey:
		return errors.New("the export needs its shared key; give the mount a copy of the server's key file")
	case !challenge.NeedsKey && hasKey:
		return errors.New("the export has no key, so the server cannot prove itself; set the key there, or mount without one")
	case fs.root != "" && fs.root != challenge.Root:
		return errors.New("the server has a different store or export from the one mounted; bring that one back, or mount again")
	}
	return nil
}

// explainRefusal puts a refusal of HELLO in an operator's terms.
func (fs *FS) explainRefusal(err error) error {
	refusal, ok := errors.AsType[oncrpc.Refusal](err)
	switch {
	case !ok:
		return err
	case refusal.Code == oncrpc.SystemError:
		return fmt.Errorf("%w; list the primary's URL too, or promote it", link.ErrStandby)
	case refusal.Code == oncrpc.VersionMismatch:
		return fmt.Errorf("this client speaks version %d of CRFS, and %w; install the same release on both", crfsproto.Version, err)
	case len(fs.options.Key) > 0:
		// Not ErrNoProgram: falling back to NFS would let anyone pose as the server.
		return errors.New("the server is not crfsd, so it cannot prove the key; check the URL, or mount without a key")
	default:
		// Other servers turn away an unknown program in more ways than one.
		return ErrNoProgram
	}
}
