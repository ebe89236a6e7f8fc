package persist

import (
	"errors"
	"time"

	"github.com/crfs/crfs/internal/store/btree"
	"github.com/crfs/crfs/internal/store/journal"
	"github.com/crfs/crfs/internal/store/medium"
)

// A metadata snapshot is ops, packed into frames of at most this size. Each frame has a
// block of its own, so damage to one spares the rest. The blocks fill zones,
// and each names the next zone.
const metaSnapshotBlockBytes = 128 << 10

// capture lets a metadata snapshot see every inode and session as it was when the
// metadata snapshot began, while writers go on. Whichever comes to one first copies it.
type capture struct {
	number  uint32
	active  bool
	nextIno uint64  // inodes from here on are younger than the metadata snapshot
	copies  []inode // not yet written

	awaited         map[*session]bool // true until it is copied; nil once all are, with their opens
	sessions, opens encodedOps
}

// encodedOps grows without ever copying what it holds.
type encodedOps struct {
	btree.Map[[]byte]
	count int64
}

func (e *encodedOps) add(o *op) {
	e.Set(e.count, o.appendTo(nil))
	e.count++
}

func (c *capture) preserve(n *inode) {
	if c.active && n.captured != c.number && n.ino < c.nextIno {
		n.captured = c.number
		c.copies = append(c.copies, n.clone())
	}
}

func (c *capture) preserveSession(ses *session) {
	if c.awaited[ses] {
		c.awaited[ses] = false
		ses.describe(c.sessions.add)
	}
}

func (c *capture) preserveOpen(o *open) {
	if c.awaited != nil && o.journalled() && o.captured != c.number {
		o.captured = c.number
		record := o.op()
		c.opens.add(&record)
	}
}

// startMetaSnapshot begins one in the background, unless one is under way. The
// caller holds the lock.
func (s *Store) startMetaSnapshot() {
	if s.metaSnapshotting || s.closed {
		return
	}
	s.metaSnapshotting = true
	s.busy.Go(func() {
		began := time.Now()
		if err := s.writeMetaSnapshot(); err != nil {
			s.log.Error("metadata snapshot failed", "error", s.journal.Fail(err))
		}
		s.mu.Lock()
		defer s.mu.Unlock()
		s.metaSnapshotting, s.pacer = false, pacer{metaSnapshotTook: time.Since(began)}
		s.metaSnapshotEnded.Broadcast()
	})
}

// writeMetaSnapshot writes the state, points both superblocks at it, and only then
// gives up the old metadata snapshot and the journal that led from it.
func (s *Store) writeMetaSnapshot() error {
	w, tables, err := s.beginMetaSnapshot()
	if err != nil {
		return err
	}
	s.writeInodes(w)
	s.writeObjects(w)
	w.addEncoded(tables...)
	s.writeSessions(w)
	if w.flush(); w.err != nil {
		return w.err
	}
	// The metadata snapshot may point to data that only the sync of its record fences,
	// and lacks the objects that later records have freed.
	if err := s.journal.Sync(); err != nil {
		return err
	}
	if err := s.medium.Fence(); err != nil {
		return err
	}
	if err := s.updateSuperblocks(func(sb *superblock) { sb.MetaSnapshot = w.root }); err != nil {
		return err
	}
	s.journal.Trim(w.root.Position)

	s.mu.Lock()
	defer s.mu.Unlock()
	used := s.zones.Needed(w.root.Blocks * metaSnapshotBlockBytes)
	s.release(append(s.metaSnapshotZones, w.zones[used:]...))
	s.metaSnapshotZones, s.nextMetaSnapshotZones = w.zones[:used], 0
	s.counters.Snapshots++
	return nil
}

// beginMetaSnapshot fixes the moment that the metadata snapshot shows, and takes its zones.
func (s *Store) beginMetaSnapshot() (*metaSnapshotWriter, [][]byte, error) {
	w := &metaSnapshotWriter{medium: s.medium, salt: s.super.Salt, block: make([]byte, journal.HeaderBytes, 2*metaSnapshotBlockBytes)}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.sweep(&walk{store: s})
	s.zones.Reclaim(s.journal.Durable())
	for range min(s.metaSnapshotNeeds(0), s.zones.FreeCount()) {
		w.zones = append(w.zones, s.zones.TakeZone())
	}
	if len(w.zones) == 0 {
		return nil, nil, errMetaSnapshotRoom
	}
	s.nextMetaSnapshotZones = len(w.zones)
	w.root = metaSnapshotRoot{ID: random(), Address: w.zones[0].Offset, Sequence: s.sequence, Position: s.journal.Head()}
	s.capture = capture{number: s.capture.number + 1, active: true, nextIno: s.nextIno, awaited: map[*session]bool{}}

	// Losing the exports' names would cost the most, so they go at both ends.
	var tables [][]byte
	add := func(o *op) { tables = append(tables, o.appendTo(nil)) }
	add(&op{kind: opCounters, ino: s.nextIno, generation: s.epoch, sequence: s.lastSeal})
	for _, e := range s.exports {
		add(&op{kind: opExport, ino: e.rootIno, export: e.id, name: e.name})
	}
	w.first = tables
	for n, sl := range s.seals {
		add(&op{kind: opSeal, ino: n.ino, sequence: sl.sequence, time: sl.time, digest: sl.digest})
	}
	for _, ses := range s.sessions {
		s.capture.awaited[ses] = true
	}
	return w, tables, nil
}

// writeInodes writes every inode and then, since a name needs its inode, every
// directory's names.
func (s *Store) writeInodes(w *metaSnapshotWriter) {
	w.addEncoded(w.first...)
	var directories, batch []inode
	s.scanInodes(s.capture.preserve, func(last bool) {
		batch, s.capture.copies = s.capture.copies, batch[:0]
		s.capture.active = !last
	}, func() {
		for i := range batch {
			if w.addInode(&batch[i]); batch[i].dir != nil {
				directories = append(directories, batch[i])
			}
		}
		clear(batch)
	})
	for i := range directories {
		for cookie, entry := range directories[i].dir.entries.All() {
			w.add(&op{kind: opLink, ino: directories[i].ino, name: entry.name, cookie: cookie, other: entry.child.ino})
		}
	}
}

// writeSessions writes the sessions that the metadata snapshot began with, and then their opens.
func (s *Store) writeSessions(w *metaSnapshotWriter) {
	s.mu.Lock()
	c, steps := &s.capture, walk{store: s}
	for ses := range c.awaited {
		c.preserveSession(ses)
		steps.pause(1 + len(ses.slots))
		for _, opened := range ses.opens {
			c.preserveOpen(opened)
			steps.pause(1)
		}
	}
	tables := []encodedOps{c.sessions, c.opens}
	*c = capture{number: c.number}
	s.mu.Unlock()
	for _, table := range tables {
		for _, encoded := range table.All() {
			w.addEncoded(encoded)
		}
	}
}

var errMetaSnapshotRoom = errors.New("the metadata snapshot outgrew the space kept for it")

type metaSnapshotWriter struct {
	medium medium.Medium
	salt   uint64
	zones  []Range
	first  [][]byte // ops that precede the inodes
	root   metaSnapshotRoot
	block  []byte
	err    error
}

func (w *metaSnapshotWriter) addInode(n *inode) {
	w.add(&op{
		kind: opInode, ino: n.ino, export: n.export.id, generation: n.generation,
		fileKind: n.kind, major: n.major, minor: n.minor, attrs: n.attrs,
	})
	for _, x := range n.xattrs {
		w.add(&op{kind: opSetXattr, ino: n.ino, name: x.name, value: x.value})
	}
	o := op{kind: opMap, ino: n.ino}
	for o.offset, o.extent = range n.extents.All() {
		w.add(&o)
	}
}

func (w *metaSnapshotWriter) add(o *op) { w.extend(o.appendTo(w.block)) }

func (w *metaSnapshotWriter) addEncoded(ops ...[]byte) {
	for _, encoded := range ops {
		w.extend(append(w.block, encoded...))
	}
}

// extend takes the block with one more op, which moves to the next if it does not fit.
func (w *metaSnapshotWriter) extend(block []byte) {
	if len(block) > metaSnapshotBlockBytes {
		overflow := block[len(w.block):]
		w.flush()
		block = append(w.block[:journal.HeaderBytes], overflow...)
	}
	w.block = block
}

func (w *metaSnapshotWriter) flush() {
	zoneBytes := w.zones[0].Length
	done := w.root.Blocks * metaSnapshotBlockBytes
	at := int(done / zoneBytes)
	if w.err == nil && at == len(w.zones) {
		w.err = errMetaSnapshotRoom
	}
	if w.err != nil {
		return
	}
	next := w.zones[min(at+1, len(w.zones)-1)].Offset
	journal.FinishFrame(w.block, w.salt, journal.MetaSnapshotFrame, journal.Header{Position: w.root.Blocks, Sequence: w.root.ID, Link: next})
	w.err = w.medium.WriteAt(w.block, w.zones[at].Offset+done%zoneBytes)
	w.root.Blocks++
}

func (r *recovery) loadMetaSnapshot() error {
	root, z := r.super.MetaSnapshot, &r.state.zones
	r.window = make([]byte, metaSnapshotBlockBytes)
	perZone := z.ZoneBytes() / metaSnapshotBlockBytes
	var current Range
	next := root.Address
	for block := range root.Blocks {
		if block%perZone == 0 {
			if current, next = r.findMetaSnapshotZone(next, block), 0; current.Length > 0 {
				z.Hold(current)
				r.metaSnapshotZones = append(r.metaSnapshotZones, current)
			}
		}
		err := errUnreadable
		if current.Length > 0 {
			var h journal.Header
			var payload []byte
			if h, payload, err = r.readMetaSnapshotBlock(current.Offset+block%perZone*metaSnapshotBlockBytes, block); err == nil {
				next, err = h.Link, r.applyAll(payload)
			}
		}
		if err != nil {
			if err := r.damaged("metadata snapshot block %d of %d: %v", block+1, root.Blocks, err); err != nil {
				return err
			}
		}
	}
	if r.salvage != nil {
		r.salvage.inJournal = true
	}
	return nil
}

// findMetaSnapshotZone returns the zone at address or, if damage has taken that
// address, the one that begins with the given block.
func (r *recovery) findMetaSnapshotZone(address, block int64) Range {
	z := &r.state.zones
	if zone := span(address, z.ZoneBytes()); z.Covers(zone) && (address-z.Bounds(0).Offset)%zone.Length == 0 {
		return zone
	}
	for i := range z.Len() {
		if _, _, err := r.readMetaSnapshotBlock(z.Bounds(i).Offset, block); err == nil {
			return z.Bounds(i)
		}
	}
	return Range{}
}

func (r *recovery) readMetaSnapshotBlock(address, block int64) (journal.Header, []byte, error) {
	if err := r.read(r.window[:blockBytes], address); err != nil {
		return journal.Header{}, nil, err
	}
	h := journal.PeekFrame(r.window)
	length := medium.RoundUp(journal.HeaderBytes+h.Length, blockBytes)
	if h.Sequence != r.super.MetaSnapshot.ID || h.Position != block || length > metaSnapshotBlockBytes {
		return h, nil, errUnreadable
	}
	if err := r.read(r.window[:length], address); err != nil {
		return h, nil, err
	}
	if h, payload, ok := journal.DecodeFrame(r.window[:length], r.super.Salt, journal.MetaSnapshotFrame); ok {
		return h, payload, nil
	}
	return h, nil, errUnreadable
}
