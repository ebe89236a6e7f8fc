package persist

import (
	"encoding/json"
	"fmt"
	"syscall"

	"github.com/crfs/crfs/internal/vfs"
)

// ClusterExport names the export in which a server keeps what it knows of its
// cluster. No client can name it. On a data server its files hold the objects,
// each in a range of ObjectStride bytes: such a range is written once, and a
// read that meets a hole fails.
const ClusterExport = "\x00cluster"

// ObjectStride is the distance between objects in a file of ClusterExport.
const ObjectStride = vfs.MaxBatchBytes

const memberNote = "member"

// Member is a data server's place in its cluster.
type Member struct {
	Cluster string       `json:"cluster"` // the UUID of the name server's store
	Server  vfs.ServerID `json:"server"`
	// Term and Record are the latest point in the name server's history that this server has heard of.
	Term   uint64 `json:"term"`
	Record uint64 `json:"record"`
}

// SetMember makes the store a data server's.
func (s *Store) SetMember(m Member) error {
	e, err := s.Export(ClusterExport)
	if err != nil {
		return err
	}
	note, _ := json.Marshal(m) // it cannot fail
	return e.SetNote(e.Root(), memberNote, note)
}

// member returns the zero value unless the store is a data server's.
func (st *state) member() (m Member) {
	for _, e := range st.exports {
		if root := st.inodes[e.rootIno]; e.holdsObjects() && root != nil {
			note, _ := root.xattr(keyNote + memberNote)
			_ = json.Unmarshal([]byte(note), &m) // there may be none
		}
	}
	return m
}

func (e *export) holdsObjects() bool { return e.name == ClusterExport }

// checkUnwritten refuses a second write to an object.
func (n *inode) checkUnwritten(offset int64) error {
	if first := offset - offset%ObjectStride; n.export.holdsObjects() && n.mappedBytes(first, first+ObjectStride) > 0 {
		return fmt.Errorf("an object is written only once: %w", syscall.EEXIST)
	}
	return nil
}

// checkWhole refuses a read that would take a missing object for zeros.
func (n *inode) checkWhole(offset int64, length int) error {
	if n.export.holdsObjects() && n.mappedBytes(offset, offset+int64(length)) < int64(length) {
		return vfs.ErrNoObject
	}
	return nil
}
