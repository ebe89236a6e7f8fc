package access

import (
	"errors"
	"log/slog"
	"sync/atomic"

	"github.com/crfs/crfs/internal/rpc/oncrpc"
	"github.com/crfs/crfs/internal/vfs"
)

// Meter counts the file data of a client or an export.
type Meter struct{ Written, Read atomic.Uint64 }

// Meters are all those that one transfer counts for.
type Meters [2]*Meter

// Wrote counts bytes that a client has written.
func (all Meters) Wrote(bytes int64) {
	for _, m := range all {
		m.Written.Add(uint64(bytes))
	}
}

// Read counts bytes that a client has read.
func (all Meters) Read(bytes int64) {
	for _, m := range all {
		m.Read.Add(uint64(bytes))
	}
}

// Address returns a peer's host as the transport knows it, which no client can choose.
func Address(peer oncrpc.Peer) string {
	if !peer.Addr.IsValid() {
		return "localhost"
	}
	return peer.Addr.Addr().Unmap().String()
}

// AuditRefusal logs and counts the outcome of a call, if a quota refused it.
func (e *Export) AuditRefusal(log *slog.Logger, who vfs.Cred, err error) {
	type refusal interface {
		error
		RefusedPath() string
	}
	if refused, ok := errors.AsType[refusal](err); ok {
		e.QuotaRefusals.Add(1)
		log.Warn("a quota refused a change", append(who.Audit(e.Name, refused.RefusedPath()), "why", err)...)
	}
}
