package checkpoint

import (
	"slices"

	"github.com/crfs/crfs/internal/vfs"
	"github.com/crfs/crfs/persist"
)

// accountsOf returns the accounts that bound a caller: their own, their groups' and the
// export's. Of the supplementary groups it leaves out those that own nothing.
func accountsOf(fs persist.Export, who vfs.Cred) []vfs.Account {
	owners := []vfs.Owner{{Kind: vfs.User, ID: who.UID}, {Kind: vfs.Group, ID: who.GID}}
	for _, gid := range slices.Compact(slices.Sorted(slices.Values(who.Groups))) {
		if gid != who.GID {
			owners = append(owners, vfs.Owner{Kind: vfs.Group, ID: gid})
		}
	}
	accounts := slices.DeleteFunc(fs.Accounts(owners...), func(a vfs.Account) bool {
		return a.Owner.Kind == vfs.Group && a.Owner.ID != who.GID && a.Used.Files == 0
	})
	return append(accounts[:min(len(accounts), vfs.MaxAccounts-1)], fs.Accounts(vfs.Owner{})...)
}
