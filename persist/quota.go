package persist

import "github.com/crfs/crfs/internal/vfs"

// usage is what some files hold.
type usage struct {
	bytes [vfs.MaxCopies + 1]int64 // by the copies in their protection
}

// charge adds bytes of n to the usage of those who pay for it.
func (n *inode) charge(bytes int64) { n.export.usage.bytes[n.protection.copies] += bytes }

// charged counts every copy that is asked for.
func (e *export) charged(u *usage) (bytes int64) {
	for copies, held := range u.bytes {
		bytes += held * int64(e.resolve(protection{copies: uint8(copies)}).Copies)
	}
	return bytes
}

func (e *export) quotaLeft() int64 { return max(0, e.quotaBytes-e.charged(&e.usage)) }

// mayGrow reports whether the quota has room for more bytes in or beneath n.
func (n *inode) mayGrow(bytes int64) error {
	if e := n.export; e.quotaBytes > 0 && bytes > e.quotaLeft()/int64(n.wanted().Copies) {
		return &noRoomError{refusal: errOverQuota}
	}
	return nil
}

// SetQuota bounds, until the store is closed, the bytes that the export's files
// hold. A clone counts in full, and so does each copy. Zero lifts the bound.
func (e Export) SetQuota(bytes int64) { e.store.locked(func() { e.export.quotaBytes = bytes }) }
