package crfsproto

import (
	"crypto/hmac"
	"crypto/sha256"

	"github.com/crfs/crfs/internal/rpc/xdr"
	"github.com/crfs/crfs/internal/vfs"
)

// Nonce is a random value that is used once.
type Nonce [16]byte

// Proof shows that its maker holds a key.
type Proof [sha256.Size]byte

// Equal compares proofs in a time that tells nothing about them.
func (p Proof) Equal(other Proof) bool { return hmac.Equal(p[:], other[:]) }

// Role keeps one end's proof from serving as the other's.
type Role string

// The ends of a connection.
const (
	ClientRole Role = "crfs client"
	ServerRole Role = "crfs server"
)

// Prove returns HMAC-SHA256(key, role | hello | the server's nonce).
func Prove(key []byte, role Role, hello Hello, server Nonce) Proof {
	mac := hmac.New(sha256.New, key)
	mac.Write(append(xdr.Append([]byte(role), &hello), server[:]...))
	return Proof(mac.Sum(nil))
}

// Hello names the export that a client wants.
type Hello struct {
	Export string
	Nonce  Nonce
}

func (h *Hello) Code(c *xdr.Codec) {
	codeName(c, &h.Export, vfs.MaxName)
	c.Fixed(h.Nonce[:])
}

// Challenge is good for one ATTACH on the same connection.
type Challenge struct {
	Nonce    Nonce
	NeedsKey bool
	// Root tells a client that reconnects whether this is still the same tree.
	Root vfs.Handle
}

func (ch *Challenge) Code(c *xdr.Codec) {
	c.Fixed(ch.Nonce[:])
	c.Bool(&ch.NeedsKey)
	codeHandle(c, &ch.Root)
}

// Token is something that only the store's secret can make.
type Token [16]byte

// Equal compares tokens in a time that tells nothing about them.
func (t Token) Equal(other Token) bool { return hmac.Equal(t[:], other[:]) }

// Ticket names a session and proves that it is its holder's.
type Ticket struct {
	Session uint64
	Token   Token
}

func (t *Ticket) Code(c *xdr.Codec) {
	c.Uint64(&t.Session)
	c.Fixed(t.Token[:])
}

// Attach binds the connection to a session, and ends its previous connection.
type Attach struct {
	Proof   Proof  // by ClientRole, if the export has a key
	Resume  Ticket // zero to start a session
	Offered Features
	Client  Identity // empty from the first release
}

// Identity is what a client says of itself, for people to read. Nothing checks it.
type Identity struct{ Host, Version string }

func (a *Attach) Code(c *xdr.Codec) {
	c.Fixed(a.Proof[:])
	a.Resume.Code(c)
	a.Offered.code(c)
	if hasNextField(c) {
		text(c, &a.Client.Host)
		text(c, &a.Client.Version)
	}
}

// Attached tells a client the terms of its session.
type Attached struct {
	Proof       Proof // by ServerRole, if the export has a key
	Ticket      Ticket
	LeaseMillis uint32
	// MustReclaim says that the server has restarted, and takes only RECLAIM
	// until the client has restored its opens and locks.
	MustReclaim bool
	ReadOnly    bool
	Survives    string
	// Flushes is how directly placed data may be made durable on this
	// connection. It is empty if there is no direct placement.
	Flushes Flush
	// PreferDirect says that direct placement is the better path for large transfers.
	PreferDirect bool
	Features     Features
}

func (a *Attached) Code(c *xdr.Codec) {
	c.Fixed(a.Proof[:])
	a.Ticket.Code(c)
	c.Uint32(&a.LeaseMillis)
	c.Bool(&a.MustReclaim)
	c.Bool(&a.ReadOnly)
	text(c, &a.Survives)
	xdr.Word(c, &a.Flushes)
	c.Bool(&a.PreferDirect)
	a.Features.code(c)
}

// Grant proves that a session was allowed to open a file.
type Grant struct {
	Handle   vfs.Handle
	Access   vfs.Access
	UID, GID uint32 // who opened it
	Token    Token
}

func (g *Grant) Code(c *xdr.Codec) {
	codeHandle(c, &g.Handle)
	xdr.Word(c, &g.Access)
	c.Uint32(&g.UID)
	c.Uint32(&g.GID)
	c.Fixed(g.Token[:])
}

// HeldOpen is an open that a client had before a restart.
type HeldOpen struct {
	ID    OpenID
	Grant Grant
}

// Reclaim restores part of a session's state. It may be repeated.
type Reclaim struct {
	Opens []HeldOpen
	Locks []FileLock
	Last  bool
}

func (r *Reclaim) Code(c *xdr.Codec) {
	xdr.Array(c, &r.Opens, MaxReclaims, func(c *xdr.Codec, held *HeldOpen) {
		xdr.Hyper(c, &held.ID)
		held.Grant.Code(c)
	})
	xdr.Array(c, &r.Locks, MaxReclaims, func(c *xdr.Codec, held *FileLock) { held.Code(c) })
	c.Bool(&r.Last)
}

// Reclaimed lists the files on which an open or a lock could not be restored.
type Reclaimed struct{ Lost []vfs.Handle }

// MaxReclaimedBytes bounds the encoding of a Reclaimed.
const MaxReclaimedBytes = 4 + 2*MaxReclaims*(4+vfs.MaxHandle)

func (r *Reclaimed) Code(c *xdr.Codec) { xdr.Array(c, &r.Lost, 2*MaxReclaims, codeHandle) }

// Status is the server's state, as its clients may see it.
type Status struct {
	Medium        string `json:"medium" help:"What the store lives on."`
	Survives      string `json:"survives" help:"What acknowledged data outlives."`
	Mirror        string `json:"mirror,omitempty" help:"The status of the server's mirror."`
	InGrace       bool   `json:"in_grace" help:"Whether the server is waiting for clients to reclaim their state."`
	UptimeSeconds uint64 `json:"uptime_seconds" help:"Time since the server started."`
	Sessions      uint64 `json:"sessions" help:"Clients with a session at the server."`
	Opens         uint64 `json:"opens" help:"Files open at the server."`
	Locks         uint64 `json:"locks" help:"Locks held at the server."`
	TotalBytes    uint64 `json:"size_bytes" help:"Size of the export."`
	FreeBytes     uint64 `json:"free_bytes" help:"Free space in the export."`
	Problem       string `json:"problem,omitempty" help:"Why the server is not healthy."`
}

// MaxStatusBytes bounds the encoding of a Status.
const MaxStatusBytes = 4*(4+MaxText) + 4 + 6*8

func (s *Status) Code(c *xdr.Codec) {
	text(c, &s.Medium)
	text(c, &s.Survives)
	text(c, &s.Mirror)
	c.Bool(&s.InGrace)
	c.Uint64(&s.UptimeSeconds)
	c.Uint64(&s.Sessions)
	c.Uint64(&s.Opens)
	c.Uint64(&s.Locks)
	c.Uint64(&s.TotalBytes)
	c.Uint64(&s.FreeBytes)
	if hasNextField(c) {
		text(c, &s.Problem)
	}
}
