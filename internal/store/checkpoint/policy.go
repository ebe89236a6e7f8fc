package checkpoint

import (
	"path"
	"strings"
	"syscall"

	"github.com/crfs/crfs/internal/vfs"
	"github.com/crfs/crfs/persist"
)

// policy is a parent's note. It lends its setter no rights that they lack.
type policy struct {
	Keep           int    `json:"keep,omitempty"`
	PruneDrain     bool   `json:"prune_drain,omitempty"`
	CommitOn       []byte `json:"commit_on,omitempty"`
	CommitOnRename []byte `json:"commit_on_rename,omitempty"`

	UID    uint32   `json:"uid"`
	Groups []uint32 `json:"groups"` // the setter's own comes first
}

func (p policy) public() vfs.Policy {
	return vfs.Policy{Keep: p.Keep, PruneDrain: p.PruneDrain, CommitOn: string(p.CommitOn), CommitOnRename: string(p.CommitOnRename)}
}

// rights is who may use a directory. A checkpoint's cannot change.
type rights struct{ uid, gid, mode uint32 }

func rightsOf(attr vfs.Attr) rights { return rights{attr.UID, attr.GID, attr.Mode} }

// governs reports whether the policy applies to a child of its parent.
func (p policy) governs(parent vfs.Attr, child rights) bool {
	if len(p.Groups) == 0 {
		return false
	}
	setter, attr := vfs.Cred{UID: p.UID, GID: p.Groups[0], Groups: p.Groups}, vfs.Attr{UID: child.uid, GID: child.gid, Mode: child.mode}
	return p.UID == 0 || p.UID == child.uid || p.UID == parent.UID && attr.Permits(setter, vfs.Read|vfs.Write|vfs.Execute)
}

// policyOver returns the policy that governs dir, or the zero one.
func policyOver(fs persist.Export, dir vfs.Handle) policy {
	parent, err := fs.Lookup(root, dir, "..")
	if err != nil {
		return policy{}
	}
	p, err := readNote[policy](fs, parent.Handle, policyNote)
	if err != nil || len(p.Groups) == 0 {
		return policy{}
	}
	if child, err := fs.GetAttr(root, dir); err != nil || !p.governs(parent.Attr, rightsOf(child)) {
		return policy{}
	}
	return p
}

func getPolicy(fs persist.Export, dir vfs.Handle) (vfs.Policy, error) {
	if _, err := fs.Lookup(root, dir, "."); err != nil {
		return vfs.Policy{}, err
	}
	p, err := readNote[policy](fs, dir, policyNote)
	return p.public(), err
}

func checkPolicy(p vfs.Policy) error {
	_, patternErr := path.Match(p.CommitOnRename, "")
	switch {
	case p.Keep < 0:
		return vfs.Errorf(syscall.EINVAL, "the number to keep cannot be negative")
	case p.PruneDrain && p.Keep == 0:
		return vfs.Errorf(syscall.EINVAL, "the drain is pruned only of what retention removes; give a number to keep")
	case p.CommitOn != "" && vfs.CheckName(p.CommitOn) != nil || vfs.IsDots(p.CommitOn):
		return vfs.Errorf(syscall.EINVAL, "%q is not a file's name; give one without a directory", p.CommitOn)
	case patternErr != nil || strings.Contains(p.CommitOnRename, "/") || len(p.CommitOnRename) > vfs.MaxName:
		return vfs.Errorf(syscall.EINVAL, "%q is not a pattern for one name; write it like 'step-*'", p.CommitOnRename)
	}
	return nil
}

func (s *Service) setPolicy(fs persist.Export, who vfs.Cred, dir vfs.Handle, wanted vfs.Policy) error {
	if err := checkPolicy(wanted); err != nil {
		return err
	}
	parent, err := fs.Lookup(who, dir, ".")
	if err != nil {
		return err
	}
	s.records.Lock()
	defer s.records.Unlock()
	old, err := readNote[policy](fs, dir, policyNote)
	switch {
	case err != nil:
		return err
	case who.UID == 0 || who.UID == parent.Attr.UID:
	case !parent.Attr.Permits(who, vfs.Write):
		return vfs.Errorf(syscall.EACCES, "setting a policy needs permission to write the directory")
	case len(old.Groups) > 0 && old.UID != who.UID:
		return vfs.Errorf(syscall.EPERM, "user %d set this policy; only they or the directory's owner can change it", old.UID)
	}
	defer s.retainer.wake(dir)
	if wanted == (vfs.Policy{}) {
		return fs.SetNote(dir, policyNote, nil)
	}
	const maxGroups = 1024 // to fit a note
	return writeNote(fs, dir, policyNote, policy{
		Keep: wanted.Keep, PruneDrain: wanted.PruneDrain, CommitOn: []byte(wanted.CommitOn), CommitOnRename: []byte(wanted.CommitOnRename),
		UID: who.UID, Groups: append([]uint32{who.GID}, who.Groups[:min(len(who.Groups), maxGroups)]...),
	})
}
