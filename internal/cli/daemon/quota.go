package daemon

import (
	"cmp"
	"fmt"
	"maps"
	"os/user"
	"slices"
	"strconv"

	"github.com/crfs/crfs/internal/cli/size"
	"github.com/crfs/crfs/internal/vfs"
	"github.com/crfs/crfs/persist"
)

// Quota bounds a user or a group. What it leaves out is the default, and zero is no bound.
type Quota struct {
	Bytes *size.Bytes `toml:"bytes" json:"bytes,omitempty"`
	Files *int64      `toml:"files" json:"files,omitempty"`
}

func (q Quota) over(limit persist.Amount) persist.Amount {
	if q.Bytes != nil {
		limit.Bytes = int64(*q.Bytes)
	}
	if q.Files != nil {
		limit.Files = *q.Files
	}
	return limit
}

func (e Export) hasQuota() bool {
	return e.Quota != 0 || e.UserQuota != Quota{} || e.GroupQuota != Quota{} || len(e.Users)+len(e.Groups) > 0
}

func (e Export) quotas() (persist.Quotas, error) {
	q := persist.Quotas{User: e.UserQuota.over(persist.Amount{}), Group: e.GroupQuota.over(persist.Amount{})}
	var userErr, groupErr error
	q.Users, userErr = byID(vfs.User, e.Users, q.User)
	q.Groups, groupErr = byID(vfs.Group, e.Groups, q.Group)
	return q, cmp.Or(userErr, groupErr)
}

func byID(kind vfs.OwnerKind, listed map[string]Quota, fallback persist.Amount) (map[uint32]persist.Amount, error) {
	limits, names := map[uint32]persist.Amount{}, map[uint32]string{}
	for _, name := range slices.Sorted(maps.Keys(listed)) {
		id, err := idOf(kind, name)
		if err != nil {
			return nil, fmt.Errorf("this host knows no %s %q; give its number: %w", kind, name, err)
		}
		if other, twice := names[id]; twice {
			return nil, fmt.Errorf("%q and %q are the same %s; give it one quota", other, name, kind)
		}
		limits[id], names[id] = listed[name].over(fallback), name
	}
	return limits, nil
}

func idOf(kind vfs.OwnerKind, name string) (uint32, error) {
	number := name
	switch _, err := strconv.ParseUint(name, 10, 32); {
	case err == nil:
	case kind == vfs.User:
		found, err := user.Lookup(name)
		if err != nil {
			return 0, err
		}
		number = found.Uid
	default:
		found, err := user.LookupGroup(name)
		if err != nil {
			return 0, err
		}
		number = found.Gid
	}
	id, err := strconv.ParseUint(number, 10, 32)
	return uint32(id), err
}
