package fusefs

import (
	"unsafe"

	"github.com/hanwen/go-fuse/v2/fuse"
)

// header copies what the table of calls needs from a request.
func (r *request) header() callHeader {
	h := callHeader{unique: r.head.Unique, opcode: r.head.Opcode, caller: r.head.Caller, nodes: [2]uint64{r.head.NodeId}}
	switch h.opcode {
	case opRename, opRename2, opLink: // each starts with its other node
		h.nodes[1] = (*fuse.LinkIn)(unsafe.Pointer(&r.head)).Oldnodeid
	case opWrite:
		if r.head.WriteFlags&fuse.WRITE_CACHE != 0 {
			h.pageBytes = r.head.Size
		}
	}
	return h
}

// waiters returns the processes that may be waiting for a call.
func (l *loop) waiters(h callHeader) []fuse.Caller {
	if h.pageBytes == 0 {
		return []fuse.Caller{h.caller}
	}
	if n := l.fs.nodes.get(h.nodes[0]); n != nil { // the call may have ended
		return n.allPageUsers()
	}
	return nil
}

// abandon answers a call of a dying process in the worker's stead.
func (l *loop) abandon(h callHeader) {
	l.fs.counters.abandoned.Add(1)
	if n := l.fs.nodes.get(h.nodes[0]); n != nil && (h.opcode == opWrite || h.opcode == opSetAttr || h.opcode == opFallocate) {
		n.noteDeath()
	}
	r := new(request)
	r.head.Unique, r.head.Opcode = h.unique, h.opcode
	if h.pageBytes == 0 {
		l.report(l.send(r, r.frame(fuse.EINTR)...))
		return
	}
	// An error would fail the pages for every process. The write goes on, and a
	// later fsync or close waits for it.
	r.wrote.Size = h.pageBytes
	l.report(l.send(r, r.frame(fuse.OK, bytesOf(&r.wrote))...))
}

// undo gives back what a reply would have handed to the kernel.
func (l *loop) undo(opcode uint32, reply []byte) {
	if (*fuse.OutHeader)(unsafe.Pointer(&reply[0])).Status != 0 {
		return
	}
	results := unsafe.Pointer(&reply[unsafe.Sizeof(fuse.OutHeader{})])
	release := func(fh uint64) {
		o := l.fs.opens.remove(fh)
		o.file.SetKilled(opcode != opOpen)
		l.fs.close(o)
	}
	switch opcode {
	case opOpen:
		release((*fuse.OpenOut)(results).Fh)
	case opCreate, opTmpfile:
		release((*fuse.CreateOut)(results).Fh)
		fallthrough
	case opLookup, opSymlink, opMknod, opMkdir, opLink:
		if id := (*fuse.EntryOut)(results).NodeId; id != probeNode {
			l.fs.Forget(id, 1)
		}
	}
}
