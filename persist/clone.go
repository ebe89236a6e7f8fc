package persist

import (
	"cmp"
	"slices"
	"strings"
	"syscall"

	"github.com/crfs/crfs/internal/vfs"
)

// Clone copies a tree to a new name, atomically and without copying its data,
// and seals the copy if asked. Open files are copied as they stand, evicted
// ones stay evicted, and a torn one refuses a sealed copy. The copy belongs to
// the caller, unless that is root. Only regular files keep their notes.
func (e Export) Clone(who vfs.Cred, from, toDir vfs.Handle, name string, sealed bool) (vfs.Entry, error) {
	e.request.Observe = nil
	return e.changeEntry(func(t *txn) (*inode, error) {
		source, err := e.inode(from)
		if err != nil {
			return nil, err
		}
		if sealed && source.dir == nil {
			return nil, syscall.ENOTDIR
		}
		parent, err := e.vacancy(who, toDir, name)
		if err != nil {
			return nil, err
		}
		if err := t.mayClone(who, source, sealed); err != nil {
			return nil, err
		}
		ino := t.nextIno
		t.emit(&op{
			kind: opClone, ino: source.ino, other: ino, generation: t.epoch, time: t.now,
			privileged: bit(who.UID == 0), attrs: t.inherited(who, parent, vfs.Spec{}),
		})
		made := t.inodes[ino]
		t.addName(parent, name, made)
		if sealed {
			t.sealTree(made)
		}
		return made, nil
	})
}

func (t *txn) mayClone(who vfs.Cred, source *inode, sealed bool) error {
	var dataBytes, metadataBytes int64
	err := checkTree("copy", source, func(n *inode) error {
		switch {
		case n.dir != nil && !n.permits(who, vfs.Read|vfs.Execute), !n.permits(who, vfs.Read):
			return syscall.EACCES
		case isDevice(n.kind) && who.UID != 0:
			return syscall.EPERM
		case sealed && n.flags&flagTorn != 0:
			return ErrTorn
		}
		dataBytes += n.usedBytes
		metadataBytes += n.cost()
		return nil
	})
	return cmp.Or(err, source.export.mayGrow(dataBytes), t.mayGrow(ordinary, metadataBytes+blockBytes))
}

// cost returns what an inode, and the names that it holds, count toward the metadata.
func (n *inode) cost() int64 {
	total := int64(inodeCost)
	for _, x := range n.xattrs {
		total += valueCost(x.name, x.value)
	}
	for _, l := range n.extents.leaves {
		total += int64(len(l.items)) * extentCost
	}
	if n.dir != nil {
		total += directoryCost
		for _, entry := range n.dir.entries.all() {
			total += nameCost + int64(len(entry.name))
		}
	}
	return total
}

// cloneTree numbers the copies in the order of a walk, so replay makes the same
// tree from one small op.
func (st *state) cloneTree(source *inode, o *op) error {
	if o.other < st.nextIno || o.other > maxNumber {
		return errMalformed
	}
	st.nextIno = o.other
	c := cloner{st, o.generation, o.time, o.privileged != 0, o.attrs.uid, o.attrs.gid, map[*inode]*inode{}}
	_, err := c.copy(source)
	return err
}

type cloner struct {
	*state
	generation uint32
	now        vfs.Time
	keepOwners bool
	uid, gid   uint32
	linked     map[*inode]*inode // the copies of files that have several names
}

func (c *cloner) copy(source *inode) (*inode, error) {
	if n := c.linked[source]; n != nil {
		return n, nil
	}
	n := &inode{
		ino: c.nextIno, export: source.export, generation: c.generation, kind: source.kind,
		major: source.major, minor: source.minor, attrs: source.attrs, extents: source.extents.clone(), xattrs: source.xattrs,
	}
	n.ctime, n.flags = c.now, n.flags|flagCloned
	if !c.keepOwners {
		if n.uid != c.uid || n.gid != c.gid {
			n.perm &^= syscall.S_ISUID | syscall.S_ISGID
		}
		n.uid, n.gid = c.uid, c.gid
	}
	private := func(x xattr) bool { return x.name == keyKilled || !n.isRegular() && strings.HasPrefix(x.name, keyNote) }
	if slices.ContainsFunc(n.xattrs, private) {
		n.xattrs = slices.DeleteFunc(slices.Clone(n.xattrs), private)
	}
	c.add(n)
	for _, x := range n.xattrs {
		c.countXattr(x, +1)
	}
	for _, e := range n.extents.all() {
		c.count(n, e, +1)
	}
	if source.links > 1 {
		c.linked[source] = n
	}
	if source.dir == nil {
		return n, nil
	}
	for cookie, entry := range source.dir.entries.all() {
		child, err := c.copy(entry.child)
		if err == nil {
			err = c.link(n, entry.name, cookie, child)
		}
		if err != nil {
			return nil, err
		}
	}
	return n, nil
}
