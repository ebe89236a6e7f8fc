package server

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/crfs/crfs/internal/rpc/crfsproto"
	"github.com/crfs/crfs/internal/vfs"
	"github.com/crfs/crfs/server/internal/access"
)

// maxListed bounds the writers, and the locks, that Activity lists.
const maxListed = 10_000

// Activity is who is using a server.
type Activity struct {
	Clients []Client `json:"clients"`
	// Writers and Locks list at most 10,000 each. A client's counts are complete.
	Writers []Writer   `json:"writers"`
	Locks   []HeldLock `json:"locks"`
}

// Client is a session, or the connection of a stock NFS client.
type Client struct {
	Session string `json:"session,omitempty"`
	Export  string `json:"export,omitempty"`
	// State is "connected", "disconnected", or "awaited" after a restart.
	State string `json:"state"`
	// Host and Version are as the client gives them. One of the first release gives neither.
	Host      string    `json:"host"`
	Version   string    `json:"version"`
	Address   string    `json:"address"`
	Transport string    `json:"transport"`
	Since     time.Time `json:"since,omitzero"` // of its connection

	Writing      int     `json:"files_open_for_writing"`
	Locks        int     `json:"locks"`
	WrittenBytes uint64  `json:"written_bytes"`
	ReadBytes    uint64  `json:"read_bytes"`
	WriteRate    float64 `json:"write_bytes_per_second"`
	ReadRate     float64 `json:"read_bytes_per_second"`
}

// Holder is a user of a client, and a file that they hold.
type Holder struct {
	Session string `json:"session"`
	Host    string `json:"host"`
	User    uint32 `json:"uid"`
	Export  string `json:"export"`
	Path    string `json:"path"`
}

// Writer has a file open for writing.
type Writer struct {
	Holder
	Since time.Time `json:"since"`
}

// HeldLock is an advisory lock.
type HeldLock struct {
	Holder
	PID       uint32 `json:"pid"`
	Exclusive bool   `json:"exclusive"`
	Flock     bool   `json:"flock"`
	First     int64  `json:"first_byte"`
	Last      int64  `json:"last_byte"`
}

// writerTable says who made a session's opens for writing, which the store does not keep.
type writerTable struct {
	mu   sync.Mutex
	byID map[crfsproto.OpenID]writer
}

type writer struct {
	file  vfs.Handle
	uid   uint32
	since time.Time
}

func (t *writerTable) add(id crfsproto.OpenID, grant crfsproto.Grant) {
	if grant.Access&vfs.Write == 0 {
		return
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.byID == nil {
		t.byID = map[crfsproto.OpenID]writer{}
	}
	t.byID[id] = writer{grant.Handle, grant.UID, time.Now()}
}

func (t *writerTable) remove(id crfsproto.OpenID) {
	t.mu.Lock()
	defer t.mu.Unlock()
	delete(t.byID, id)
}

// actor returns who is behind a call. One on an open file names no user.
func (t *writerTable) actor(who vfs.Cred, open crfsproto.OpenID) vfs.Cred {
	t.mu.Lock()
	defer t.mu.Unlock()
	if w, known := t.byID[open]; known && open != 0 {
		who.UID = w.uid
	}
	return who
}

func (t *writerTable) all() []writer {
	t.mu.Lock()
	defer t.mu.Unlock()
	return slices.Collect(maps.Values(t.byID))
}

// identity is what a connection's client has said of itself.
type identity struct {
	crfsproto.Identity
	label string // for the log, with the address
}

func (c *conn) identify(said crfsproto.Identity) {
	label := access.Address(c.peer)
	if said.Host != "" {
		label = fmt.Sprintf("%s (%s)", said.Host, label)
	}
	c.identity.Store(&identity{said, label})
}

func (se *session) name() string { return fmt.Sprintf("%016x", uint64(se.id)) }

// logAttrs describe a session and its latest connection.
func (se *session) logAttrs() []any {
	attrs := []any{"session", se.name(), "export", se.export.Name}
	if c := se.conn.Load(); c != nil {
		attrs = append(attrs, "host", c.identity.Load().label, "client", c.peer.String())
	}
	return attrs
}

func (c *conn) describe(m *access.Meter) Client {
	described := Client{WrittenBytes: m.Written.Load(), ReadBytes: m.Read.Load(), State: "awaited"}
	if c == nil {
		return described
	}
	said := c.identity.Load()
	described.Address, described.Transport, described.Since = access.Address(c.peer), c.peer.Transport, c.since
	described.Host, described.Version = cmp.Or(said.Host, described.Address), said.Version
	if described.State = "connected"; !c.server.isConnected(c) {
		described.State = "disconnected"
	}
	return described
}

// Reading is what the clients had moved at one moment.
type Reading struct {
	at      time.Time
	byMeter map[*access.Meter]traffic
}

type traffic struct{ written, read uint64 }

// Reading returns the start of a measurement of rates.
func (s *Server) Reading() Reading {
	r := Reading{time.Now(), map[*access.Meter]traffic{}}
	note := func(m *access.Meter) { r.byMeter[m] = traffic{m.Written.Load(), m.Read.Load()} }
	for _, se := range s.sessions.all() {
		note(&se.meter)
	}
	for _, c := range s.nfsConns() {
		note(&c.nfsMeter)
	}
	return r
}

// Activity describes the clients, with their rates since a reading.
func (s *Server) Activity(since Reading) Activity {
	before, seconds := since.byMeter, max(time.Since(since.at), time.Millisecond).Seconds()
	describe := func(c *conn, m *access.Meter) Client {
		client := c.describe(m)
		client.WriteRate, client.ReadRate = float64(client.WrittenBytes-before[m].written)/seconds, float64(client.ReadBytes-before[m].read)/seconds
		return client
	}
	var a Activity
	for _, se := range s.sessions.all() {
		client := describe(se.conn.Load(), &se.meter)
		client.Session, client.Export = se.name(), "/"+se.export.Name
		s.addHoldings(&a, se, &client)
		a.Clients = append(a.Clients, client)
	}
	for _, c := range s.nfsConns() {
		client := describe(c, &c.nfsMeter)
		client.Version = "NFSv3"
		a.Clients = append(a.Clients, client)
	}
	slices.SortFunc(a.Clients, func(x, y Client) int {
		return cmp.Or(cmp.Compare(x.Host, y.Host), cmp.Compare(x.Session, y.Session), x.Since.Compare(y.Since))
	})
	slices.SortFunc(a.Writers, func(x, y Writer) int { return cmp.Or(x.Since.Compare(y.Since), cmp.Compare(x.Path, y.Path)) })
	slices.SortFunc(a.Locks, func(x, y HeldLock) int {
		return cmp.Or(cmp.Compare(x.Path, y.Path), cmp.Compare(x.First, y.First), cmp.Compare(x.Session, y.Session))
	})
	return a
}

func (s *Server) nfsConns() (all []*conn) {
	for key := range s.connected.Range {
		if c := key.(*conn); c.speaksNFS.Load() {
			all = append(all, c)
		}
	}
	return all
}

func (s *Server) addHoldings(a *Activity, se *session, client *Client) {
	holder := func(uid uint32, file vfs.Handle) Holder {
		return Holder{client.Session, client.Host, uid, client.Export, se.export.FS.Where(file)}
	}
	writers, locks := se.writers.all(), s.locks.Held(uint64(se.id))
	client.Writing, client.Locks = len(writers), len(locks)
	for _, w := range writers[:min(len(writers), maxListed-len(a.Writers))] {
		a.Writers = append(a.Writers, Writer{holder(w.uid, w.file), w.since})
	}
	for _, held := range locks[:min(len(locks), maxListed-len(a.Locks))] {
		l := held.Lock
		a.Locks = append(a.Locks, HeldLock{holder(l.UID, held.File), l.PID, l.Type == vfs.Exclusive, l.Flock, l.First, l.Last})
	}
}

// EndSession ends the session that [Client] names, as if its lease had run out:
// its locks are freed, and the files that it was writing are torn. The log says by whom.
func (s *Server) EndSession(name, by string) error {
	all := s.sessions.all()
	at := slices.IndexFunc(all, func(se *session) bool { return se.name() == name })
	if at < 0 || all[at].ended.Swap(true) {
		return vfs.Errorf(syscall.ENOENT, "there is no session %q; 'crfsd status' lists them", name)
	}
	se := all[at]
	if c := se.conn.Load(); c != nil {
		c.peer.Disconnect()
	}
	s.log.Warn("ended a session", append(se.logAttrs(), "by", by)...)
	return s.endSession(se)
}
