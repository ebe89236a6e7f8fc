// Package nfs3 holds the messages of NFS version 3 and of its MOUNT protocol
// (RFC 1813), in the terms of package vfs. The server and the client share them.
//
// Every result begins with a [Status] that selects the rest of its layout.
// Procedures whose layouts agree share a type.
//
// Four items are payloads, which RFC 8267 lets an RDMA transport place directly:
// the data of WRITE and READ, and the path of SYMLINK and READLINK. A message
// that has one ends with the payload's length word. The bytes travel beside it,
// and this package never touches them.
package nfs3

import (
	"github.com/crfs/crfs/internal/rpc/oncrpc"
	"github.com/crfs/crfs/internal/rpc/xdr"
	"github.com/crfs/crfs/internal/vfs"
)

// The RPC programs. Both have the same version.
const (
	Program      = 100003
	MountProgram = 100005
	Version      = 3
)

// The procedures of the NFS program.
const (
	ProcNull = iota
	ProcGetAttr
	ProcSetAttr
	ProcLookup
	ProcAccess
	ProcReadLink
	ProcRead
	ProcWrite
	ProcCreate
	ProcMkdir
	ProcSymlink
	ProcMknod
	ProcRemove
	ProcRmdir
	ProcRename
	ProcLink
	ProcReadDir
	ProcReadDirPlus
	ProcFSStat
	ProcFSInfo
	ProcPathConf
	ProcCommit
	ProcCount
)

// Procedure names a procedure of the NFS program.
func Procedure(number uint32) oncrpc.Procedure {
	return oncrpc.Procedure{Program: Program, Version: Version, Number: number}
}

// Args is the arguments of an NFS procedure.
type Args interface {
	xdr.Message
	// Subject returns the first handle, which settles the export of the call.
	Subject() vfs.Handle
}

// Result is the results of an NFS procedure.
type Result interface {
	xdr.Message
	Outcome() *Status
}

// ArgsPayloadAt is the oncrpc.PayloadLocator for the arguments of a procedure.
func ArgsPayloadAt(number uint32, prefix []byte) (offset int, ok bool) {
	switch number {
	case ProcWrite:
		return endOf(prefix, &WriteArgs{})
	case ProcSymlink:
		return endOf(prefix, &SymlinkArgs{})
	}
	return 0, false
}

// ReadPayloadAt is the oncrpc.PayloadLocator for the results of READ.
func ReadPayloadAt(prefix []byte) (offset int, ok bool) {
	var result ReadResult
	offset, ok = endOf(prefix, &result)
	return offset, ok && result.Status == OK
}

// ReadLinkPayloadAt is the oncrpc.PayloadLocator for the results of READLINK.
func ReadLinkPayloadAt(prefix []byte) (offset int, ok bool) {
	var result ReadLinkResult
	offset, ok = endOf(prefix, &result)
	return offset, ok && result.Status == OK
}

func endOf(prefix []byte, m xdr.Message) (offset int, ok bool) {
	c := xdr.Decoder(prefix)
	m.Code(c)
	return c.Offset(), c.Err() == nil
}

// list codes an XDR linked list: each element behind a 1, then a 0.
func list[T any](c *xdr.Codec, items *[]T, code func(*T)) {
	if c.Decoding() {
		*items = nil
	}
	for i := 0; ; i++ {
		more := i < len(*items)
		if !c.Bool(&more) {
			return
		}
		if c.Decoding() {
			*items = append(*items, *new(T))
		}
		code(&(*items)[i])
	}
}
