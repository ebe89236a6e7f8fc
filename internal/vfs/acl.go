package vfs

import (
	"encoding/binary"
	"math"
	"syscall"
)

// The extended attributes that carry a file's POSIX ACLs.
const (
	AccessACL  = "system.posix_acl_access"
	DefaultACL = "system.posix_acl_default"
)

// IsACL reports whether an extended attribute is one of the two.
func IsACL(name string) bool { return name == AccessACL || name == DefaultACL }

// MaxACLEntries lets the two ACLs of a new directory fit in the record that makes it.
const MaxACLEntries = 250

// ACL is a valid POSIX ACL as Linux lays it out, or empty for none: a version,
// and for each entry a tag, permissions and an ID, of 4, 2, 2 and 4 bytes.
type ACL string

const aclVersion, aclHeadBytes, aclEntryBytes = 2, 4, 8

// The tags, in the order that entries must have.
const (
	tagOwner = 1 << iota
	tagUser
	tagOwningGroup
	tagGroup
	tagMask
	tagOther

	namedTags    = tagUser | tagGroup
	requiredTags = tagOwner | tagOwningGroup | tagOther
)

type aclEntry struct {
	tag, perm uint16
	id        uint32
}

func (a ACL) len() int { return max(0, len(a)-aclHeadBytes) / aclEntryBytes }

func (a ACL) entry(i int) aclEntry {
	b := []byte(a[aclHeadBytes+i*aclEntryBytes:][:aclEntryBytes])
	return aclEntry{binary.LittleEndian.Uint16(b), binary.LittleEndian.Uint16(b[2:]), binary.LittleEndian.Uint32(b[4:])}
}

func (a ACL) rewrite(change func(*aclEntry)) ACL {
	if a.len() == 0 {
		return ""
	}
	b := binary.LittleEndian.AppendUint32(make([]byte, 0, len(a)), aclVersion)
	for i := range a.len() {
		e := a.entry(i)
		change(&e)
		b = binary.LittleEndian.AppendUint32(binary.LittleEndian.AppendUint16(binary.LittleEndian.AppendUint16(b, e.tag), e.perm), e.id)
	}
	return ACL(b)
}

// ParseACL checks the value of an extended attribute. One without entries is no ACL.
func ParseACL(value []byte) (ACL, error) {
	a := ACL(value)
	switch {
	case len(a) == 0:
		return "", nil
	case len(a) != aclHeadBytes+a.len()*aclEntryBytes:
		return "", Errorf(syscall.EINVAL, "an ACL cannot have %d bytes", len(a))
	case binary.LittleEndian.Uint32(value) != aclVersion:
		return "", Errorf(syscall.EOPNOTSUPP, "the ACL is not of version %d", aclVersion)
	case a.len() > MaxACLEntries:
		return "", Errorf(syscall.E2BIG, "an ACL has at most %d entries", MaxACLEntries)
	}
	var seen, last uint16
	for i := range a.len() {
		e := a.entry(i)
		known, named := e.tag != 0 && e.tag <= tagOther && e.tag&(e.tag-1) == 0, e.tag&namedTags != 0
		if !known || e.perm > 7 || e.tag < last || e.tag == last && !named || named && e.id == math.MaxUint32 {
			return "", Errorf(syscall.EINVAL, "entry %d of the ACL is malformed or out of order", i+1)
		}
		seen, last = seen|e.tag, e.tag
	}
	if seen != 0 && seen&requiredTags != requiredTags || seen&namedTags != 0 && seen&tagMask == 0 {
		return "", Errorf(syscall.EINVAL, "an ACL needs entries for the owner, the group and others, and a mask if it names anyone")
	}
	return a.rewrite(func(e *aclEntry) {
		if e.tag&namedTags == 0 {
			e.id = math.MaxUint32
		}
	}), nil
}

// Extended reports whether the ACL says more than permission bits can. It then has a mask.
func (a ACL) Extended() bool { return a.len() > 3 }

// shiftOf returns where in a mode an entry's permissions are, if they are there.
func (a ACL) shiftOf(e aclEntry) (shift int, inMode bool) {
	switch {
	case e.tag == tagOwner:
		return 6, true
	case e.tag == tagMask, e.tag == tagOwningGroup && !a.Extended():
		return 3, true
	}
	return 0, e.tag == tagOther
}

// Perm returns the permission bits that go with the ACL.
func (a ACL) Perm() (perm uint16) {
	for i := range a.len() {
		if shift, inMode := a.shiftOf(a.entry(i)); inMode {
			perm |= a.entry(i).perm << shift
		}
	}
	return perm
}

// WithPerm returns the ACL as a chmod leaves it.
func (a ACL) WithPerm(perm uint16) ACL {
	return a.rewrite(func(e *aclEntry) {
		if shift, inMode := a.shiftOf(*e); inMode {
			e.perm = perm >> shift & 7
		}
	})
}

// grants answers, before the mask, for one who is not the file's owner. One entry
// must give all of want. If none is about who, the bits for others decide.
func (a ACL) grants(who Cred, owningGroup uint32, want Access) (granted, applies bool) {
	for i := range a.len() {
		e := a.entry(i)
		enough := Access(e.perm)&want == want
		switch {
		case e.tag == tagUser && e.id == who.UID:
			return enough, true
		case e.tag == tagOwningGroup && who.InGroup(owningGroup), e.tag == tagGroup && who.InGroup(e.id):
			granted, applies = granted || enough, true
		}
	}
	return granted, applies
}

const maskedShift = 16

// Masked applies a umask to the mode of a new file, and keeps what that took in
// the mode's upper half. Beneath a default ACL the umask does not count.
func Masked(mode, umask uint32) uint32 { return mode&^umask | mode&umask&0o777<<maskedShift }

// Unmasked undoes Masked.
func Unmasked(mode uint32) uint32 { return mode&(1<<maskedShift-1) | mode>>maskedShift&0o777 }
