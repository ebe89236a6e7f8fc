package vfs

import "fmt"

// OwnerKind says whose files an Owner stands for.
type OwnerKind uint32

// The numbers are part of the protocol.
const (
	WholeExport OwnerKind = iota
	User
	Group
)

// Owner is who is charged for a file. The zero value is its export.
type Owner struct {
	Kind OwnerKind
	ID   uint32
}

// OwnersOf returns all who are charged for a file.
func OwnersOf(uid, gid uint32) [3]Owner { return [3]Owner{{User, uid}, {Group, gid}, {}} }

func (k OwnerKind) String() string {
	switch k {
	case User:
		return "user"
	case Group:
		return "group"
	}
	return "export"
}

func (o Owner) String() string {
	if o.Kind == WholeExport {
		return "the export"
	}
	return fmt.Sprintf("%s %d", o.Kind, o.ID)
}

// Amount counts the bytes of every copy, and files of every type. In a limit, zero is none.
type Amount struct{ Bytes, Files int64 }

// Account is what an owner has in an export, and may have.
type Account struct {
	Owner       Owner
	Used, Limit Amount
}

// MaxAccounts is the most that one reply holds.
const MaxAccounts = 128
