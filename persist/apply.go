package persist

import (
	"math"
	"slices"
	"syscall"

	"github.com/crfs/crfs/internal/store/btree"
	"github.com/crfs/crfs/internal/vfs"
)

// maxNumber bounds inode numbers and cookies, far from where they would wrap.
const maxNumber = 1 << 62

func knownKind(kind uint32) bool {
	switch kind {
	case syscall.S_IFREG, syscall.S_IFDIR, syscall.S_IFLNK, syscall.S_IFIFO, syscall.S_IFSOCK, syscall.S_IFCHR, syscall.S_IFBLK:
		return true
	}
	return false
}

func (st *state) applyInode(o *op) error {
	if o.ino == 0 || o.ino > maxNumber || o.attrs.size < 0 || !knownKind(o.fileKind) {
		return errMalformed
	}
	if st.inodes[o.ino] != nil {
		return syscall.EEXIST
	}
	n := &inode{
		ino: o.ino, export: st.export(o.export), generation: o.generation,
		kind: o.fileKind, major: o.major, minor: o.minor, attrs: o.attrs,
	}
	st.inodes[n.ino] = n
	st.nextIno = max(st.nextIno, n.ino+1)
	st.metadataBytes += n.initialize()
	n.chargeWhole(+1)
	return nil
}

func (st *state) drop(n *inode) error {
	if n.links > 0 || n.opens > 0 || n.isRoot() || n.dir != nil && len(n.dir.cookies) > 0 {
		return syscall.EBUSY
	}
	st.unseal(n)
	st.punch(n, 0, math.MaxInt64)
	for _, x := range n.xattrs {
		st.countXattr(x, -1)
	}
	if n.dir != nil {
		st.metadataBytes -= directoryCost
	}
	st.metadataBytes -= inodeCost
	n.chargeWhole(-1)
	n.xattrs, n.dropped = nil, true
	delete(st.inodes, n.ino)
	return nil
}

// checkName reports whether a directory can hold name.
func checkName(name string) error {
	if vfs.IsDots(name) {
		return syscall.EINVAL
	}
	return vfs.CheckName(name)
}

func (st *state) link(parent *inode, name string, cookie int64, child *inode) error {
	d := parent.dir
	switch {
	case child == nil:
		return syscall.ESTALE
	case d == nil || checkName(name) != nil || cookie < firstCookie || cookie > maxNumber:
		return errMalformed
	case child.export != parent.export || child.isRoot():
		return syscall.EXDEV
	case child.dir != nil && (child.links > 0 || child.contains(parent)):
		return syscall.ELOOP
	}
	if before, _ := d.entries.Floor(cookie); before.Key == cookie || d.cookies[name] != 0 {
		return syscall.EEXIST
	}
	st.edit(child)
	st.metadataBytes += parent.addEntry(name, cookie, child)
	st.protect(child, parent)
	return nil
}

func (st *state) unlink(parent *inode, name string) error {
	d := parent.dir
	if d == nil {
		return syscall.ENOTDIR
	}
	child := d.find(name)
	if child == nil {
		return syscall.ENOENT
	}
	st.edit(child)
	cookie := d.cookies[name]
	d.entries.Remove(cookie, cookie)
	if delete(d.cookies, name); len(d.cookies) == 0 && cookie > btree.LeafItems {
		d.cookies = map[string]int64{} // a map never shrinks
	}
	child.links--
	if child.dir != nil {
		child.dir.parent, child.dir.name = nil, ""
		d.subdirs--
	}
	st.metadataBytes -= nameCost + int64(len(name))
	return nil
}

func (st *state) mapExtent(n *inode, offset int64, e extent) error {
	switch {
	case !n.isRegular(), offset < 0, offset > math.MaxInt64-int64(e.length),
		e.length == 0, e.length > e.runBytes, e.skip > e.runBytes-e.length,
		e.runBytes > vfs.MaxBatchBytes, e.plain() && e.runBytes > vfs.MaxRunBytes,
		e.object == 0 && !st.zones.Covers(e.run()),
		e.folded() && (e.table.runs() > maxFoldRuns || !st.zones.Covers(e.table.place())),
		e.object != 0 && (e.address < 0 || e.address > vfs.MaxBatchBytes-int64(e.runBytes)):
		return errMalformed
	}
	if old, _ := n.extents.Floor(offset); old.Key == offset && old.Value.length == e.length {
		st.count(n, old.Value, -1)
	} else {
		st.punch(n, offset, offset+int64(e.length))
	}
	n.extents.Set(offset, e)
	st.count(n, e, +1)
	if st.folding && e.plain() {
		before, _ := n.extents.Floor(offset - 1)
		st.foldable.notice(n, before, btree.Item[extent]{Key: offset, Value: e})
	}
	return nil
}

// punch unmaps the bytes from first up to end.
func (st *state) punch(n *inode, first, end int64) {
	last, ok := n.extents.Floor(end - 1)
	if !ok || last.Key+int64(last.Value.length) <= first {
		return
	}
	st.discard(n, n.extents.Detach(first, end-1))
	var head btree.Item[extent]
	for offset, e := range n.extents.From(first) {
		if offset >= end {
			break
		}
		if offset+int64(e.length) > first {
			st.count(n, e, -1)
			if offset < first {
				head.Key, head.Value = e.within(offset, 0, first)
			}
		}
	}
	n.extents.Remove(first, end-1)
	last.Key, last.Value = last.Value.within(last.Key, end, math.MaxInt64)
	for _, kept := range [...]btree.Item[extent]{head, last} {
		if kept.Value.length > 0 {
			n.extents.Set(kept.Key, kept.Value)
			st.count(n, kept.Value, +1)
		}
	}
}

// count adds an extent to every total, or with a sign of -1 takes it away.
func (st *state) count(n *inode, e extent, sign int64) {
	n.usedBytes += sign * int64(e.length)
	n.charge(sign * int64(e.length))
	st.countSpace(e, sign, n.flags&flagCloned != 0)
}

// countSpace is the part of count that concerns no file.
func (st *state) countSpace(e extent, sign int64, shared bool) {
	st.extents += sign
	st.metadataBytes += sign * extentCost
	if e.object != 0 {
		st.countObject(e, sign)
	} else {
		st.countZones(e, sign, shared)
	}
}

// countZones lets a table keep its zone, but counts no bytes for it: it is
// metadata, and every part of a cut extent would count them again.
func (st *state) countZones(e extent, sign int64, shared bool) {
	st.zones.Count(e.run(), e.used(), sign, shared, st.sequence)
	if e.folded() {
		st.zones.Count(e.table.place(), Range{}, sign, false, st.sequence)
	}
}

// countXattr is count for an extended attribute.
func (st *state) countXattr(x xattr, sign int64) {
	st.metadataBytes += sign * valueCost(x.name, x.value)
	if x.name == keyOrigin {
		st.countSource(x.value, sign)
	}
}

func (st *state) setXattr(n *inode, name, value string) error {
	if len(name) > len(keyNote)+vfs.MaxXattrName || len(value) > vfs.MaxXattrValue {
		return errMalformed
	}
	st.removeXattr(n, name)
	index, _ := n.findXattr(name)
	n.xattrs = slices.Concat(n.xattrs[:index], []xattr{{name, value}}, n.xattrs[index:])
	st.countXattr(n.xattrs[index], +1)
	return nil
}

func (st *state) removeXattr(n *inode, name string) {
	if index, ok := n.findXattr(name); ok {
		st.countXattr(n.xattrs[index], -1)
		n.xattrs = slices.Concat(n.xattrs[:index], n.xattrs[index+1:])
	}
}
