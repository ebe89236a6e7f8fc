package persist

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"syscall"

	"github.com/crfs/crfs/internal/vfs"
)

type (
	// Amount is Bytes and Files. In a limit, zero is none.
	Amount = vfs.Amount
	// Account is what the user or group with Owner.ID has Used, and its Limit.
	Account = vfs.Account
)

// Quotas bounds what each user and each group of an export may own.
type Quotas struct {
	// User and Group apply to all but root and those who are listed.
	User, Group   Amount
	Users, Groups map[uint32]Amount
}

// Usage says who has filled an export.
type Usage struct {
	Total Account
	// Users and Groups are those who own a file or are listed in the Quotas, by ID.
	Users, Groups []Account
}

// usage is what some files hold.
type usage struct {
	bytes [vfs.MaxCopies + 1]int64 // by the copies in their protection
	files int64
}

// ledger has an entry for each owner of a file.
type ledger map[vfs.Owner]*usage

// add charges the owners of a file, or with negative amounts credits them.
func (l ledger) add(a *attrs, copies uint8, more Amount) {
	for _, owner := range vfs.OwnersOf(a.uid, a.gid) {
		l.addTo(owner, copies, more)
	}
}

func (l ledger) addTo(owner vfs.Owner, copies uint8, more Amount) {
	u := l[owner]
	if u == nil {
		u = &usage{}
		l[owner] = u
	}
	u.bytes[copies] += more.Bytes
	if u.files += more.Files; u.files == 0 && *u == (usage{}) {
		delete(l, owner)
	}
}

// charge adds bytes of n to the usage of those who pay for it.
func (n *inode) charge(bytes int64) {
	n.export.ledger.add(&n.attrs, n.protection.copies, Amount{Bytes: bytes})
}

// chargeWhole is charge for n itself and all that it holds. A sign of -1 takes them away.
func (n *inode) chargeWhole(sign int64) {
	n.export.ledger.add(&n.attrs, n.protection.copies, Amount{Bytes: sign * n.usedBytes, Files: sign})
}

// setAttrs moves the charge for n if its owners change.
func (n *inode) setAttrs(a attrs) {
	if a.uid != n.uid || a.gid != n.gid {
		n.chargeWhole(-1)
		defer n.chargeWhole(+1)
	}
	n.attrs = a
}

func (e *export) limit(owner vfs.Owner) Amount {
	listed, fallback := e.quotas.Users, e.quotas.User
	switch owner.Kind {
	case vfs.WholeExport:
		return Amount{Bytes: e.quotaBytes}
	case vfs.Group:
		listed, fallback = e.quotas.Groups, e.quotas.Group
	}
	if limit, ok := listed[owner.ID]; ok || owner.ID == 0 {
		return limit
	}
	return fallback
}

// account counts every copy that is asked for.
func (e *export) account(owner vfs.Owner) Account {
	a := Account{Owner: owner, Limit: e.limit(owner)}
	if u := e.ledger[owner]; u != nil {
		a.Used.Files = u.files
		for copies, held := range u.bytes {
			a.Used.Bytes += held * int64(e.resolve(protection{copies: uint8(copies)}).Copies)
		}
	}
	return a
}

func (e *export) quotaLeft(owner vfs.Owner) int64 {
	a := e.account(owner)
	return max(0, a.Limit.Bytes-a.Used.Bytes)
}

// quotaError says whose quota a change would pass.
type quotaError struct {
	owner vfs.Owner
	files bool   // rather than bytes
	path  string // of the file, or of the directory of a new one
}

// RefusedPath is for the server's log.
func (e *quotaError) RefusedPath() string { return e.path }

func (e *quotaError) Unwrap() error { return syscall.EDQUOT }

func (e *quotaError) Error() string {
	unit := "bytes"
	if e.files {
		unit = "files"
	}
	return fmt.Sprintf("%s has spent its quota of %s: %v", e.owner, unit, syscall.EDQUOT)
}

// mayCharge reports whether an owner's quota has room for more in or beneath n.
func (n *inode) mayCharge(owner vfs.Owner, more Amount) error {
	e := n.export
	switch limit := e.limit(owner); {
	case limit.Files > 0 && more.Files > max(0, limit.Files-e.account(owner).Used.Files):
		return &noRoomError{refusal: &quotaError{owner: owner, files: true, path: n.where()}}
	case limit.Bytes > 0 && more.Bytes > e.quotaLeft(owner)/int64(n.wanted().Copies):
		return &noRoomError{refusal: &quotaError{owner: owner, path: n.where()}}
	}
	return nil
}

// mayHold is mayCharge for all who pay for files with attributes a.
func (n *inode) mayHold(a *attrs, more Amount) error {
	for _, owner := range vfs.OwnersOf(a.uid, a.gid) {
		if err := n.mayCharge(owner, more); err != nil {
			return err
		}
	}
	return nil
}

// mayGrow reports whether the quotas have room for more bytes in n.
func (n *inode) mayGrow(bytes int64) error { return n.mayHold(&n.attrs, Amount{Bytes: bytes}) }

// mayReceive is mayHold for new files in a directory. Root may give anyone files,
// since a new server must take back all that its drain holds.
func (n *inode) mayReceive(privileged bool, a *attrs, more Amount) error {
	if privileged {
		return n.mayCharge(vfs.Owner{}, more)
	}
	return n.mayHold(a, more)
}

// mayRegroup reports whether who may move the charge for n to a group. No room is made for that.
func (n *inode) mayRegroup(who vfs.Cred, gid uint32) error {
	if who.UID == 0 || gid == n.gid {
		return nil
	}
	if short := asNoRoom(n.mayCharge(vfs.Owner{Kind: vfs.Group, ID: gid}, Amount{Bytes: n.usedBytes, Files: 1})); short != nil {
		return short.refusal
	}
	return nil
}

// boundsBytes reports whether any quota of bytes applies to n.
func (n *inode) boundsBytes() bool {
	owners := vfs.OwnersOf(n.uid, n.gid)
	return slices.ContainsFunc(owners[:], func(owner vfs.Owner) bool { return n.export.limit(owner).Bytes > 0 })
}

// SetQuota bounds, until the store is closed, the bytes that the export's files
// hold. A clone counts in full, and so does each copy. Zero lifts the bound.
func (e Export) SetQuota(bytes int64) { e.store.locked(func() { e.export.quotaBytes = bytes }) }

// SetQuotas is SetQuota for the export's users and groups. It replaces all their
// bounds, at any time. One who is already past a new bound keeps every file.
func (e Export) SetQuotas(quotas Quotas) {
	quotas.Users, quotas.Groups = maps.Clone(quotas.Users), maps.Clone(quotas.Groups)
	e.store.locked(func() { e.export.quotas = quotas })
}

// Accounts returns the account of each owner, as of one moment.
func (e Export) Accounts(owners ...vfs.Owner) []Account {
	e.store.mu.RLock()
	defer e.store.mu.RUnlock()
	accounts := make([]Account, len(owners))
	for i, owner := range owners {
		accounts[i] = e.export.account(owner)
	}
	return accounts
}

// Usage returns what the export holds, and whose it is. It walks no tree.
func (e Export) Usage() Usage {
	e.store.mu.RLock()
	defer e.store.mu.RUnlock()
	x := e.export
	return Usage{Total: x.account(vfs.Owner{}), Users: x.accounts(vfs.User, x.quotas.Users), Groups: x.accounts(vfs.Group, x.quotas.Groups)}
}

func (e *export) accounts(kind vfs.OwnerKind, listed map[uint32]Amount) (all []Account) {
	for owner := range e.ledger {
		if _, isListed := listed[owner.ID]; owner.Kind == kind && !isListed {
			all = append(all, e.account(owner))
		}
	}
	for id := range listed {
		all = append(all, e.account(vfs.Owner{Kind: kind, ID: id}))
	}
	slices.SortFunc(all, func(a, b Account) int { return cmp.Compare(a.Owner.ID, b.Owner.ID) })
	return all
}
