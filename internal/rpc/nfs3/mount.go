package nfs3

import (
	"github.com/crfs/crfs/internal/rpc/oncrpc"
	"github.com/crfs/crfs/internal/rpc/xdr"
	"github.com/crfs/crfs/internal/vfs"
)

// The procedures of the MOUNT program.
const (
	MountProcNull = iota
	MountProcMount
	MountProcDump
	MountProcUnmount
	MountProcUnmountAll
	MountProcExport
	MountProcCount
)

// The authentication flavours that crfs speaks.
const (
	AuthNone = 0
	AuthSys  = 1
)

// MaxPath bounds the path of a mount, in bytes.
const MaxPath = 1024

const (
	maxHostName = 255
	maxFlavors  = 64
)

// MountProcedure names a procedure of the MOUNT program.
func MountProcedure(number uint32) oncrpc.Procedure {
	return oncrpc.Procedure{Program: MountProgram, Version: Version, Number: number}
}

// PathArgs is the arguments of MNT and UMNT.
type PathArgs struct{ Path string }

// Code implements xdr.Message.
func (a *PathArgs) Code(c *xdr.Codec) { xdr.String(c, &a.Path, MaxPath) }

// MountResult is the results of MNT.
type MountResult struct {
	Status
	Root    vfs.Handle
	Flavors []uint32
}

// Code implements xdr.Message.
func (r *MountResult) Code(c *xdr.Codec) {
	if r.ok(c) {
		codeHandle(c, &r.Root)
		xdr.Array(c, &r.Flavors, maxFlavors, (*xdr.Codec).Uint32)
	}
}

// Mount is a server's note that a host has mounted a path.
type Mount struct{ Host, Path string }

// DumpResult is the results of DUMP.
type DumpResult struct{ Mounts []Mount }

// Code implements xdr.Message.
func (r *DumpResult) Code(c *xdr.Codec) {
	list(c, &r.Mounts, func(m *Mount) {
		xdr.String(c, &m.Host, maxHostName)
		xdr.String(c, &m.Path, MaxPath)
	})
}

// Export is a path that a server offers, and the hosts that may mount it.
type Export struct {
	Path  string
	Hosts []string
}

// ExportResult is the results of EXPORT.
type ExportResult struct{ Exports []Export }

// Code implements xdr.Message.
func (r *ExportResult) Code(c *xdr.Codec) {
	list(c, &r.Exports, func(e *Export) {
		xdr.String(c, &e.Path, MaxPath)
		list(c, &e.Hosts, func(host *string) { xdr.String(c, host, maxHostName) })
	})
}
