package control

import "github.com/crfs/crfs/internal/vfs"

// Caller is who made a call, and from where.
type Caller struct {
	vfs.Cred
	// Entry is the directory through which the call came, or nil if it came by
	// socket. It may be all of the filesystem that the caller can see.
	Entry *vfs.Handle

	writable bool // Entry is on a mount that allows changes
}
