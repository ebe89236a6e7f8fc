package fusefs

import (
	"sync/atomic"

	"github.com/hanwen/go-fuse/v2/fuse"

	"github.com/crfs/crfs/internal/control"
)

type commandServer = atomic.Pointer[control.Server]

// Carry has the mount pass the crfs program's commands to a server that is
// listening. It is for that program alone.
func (s *Server) Carry(commands *control.Server) { s.fs.commands.Store(commands) }

func (fs *filesystem) origin(in *fuse.InHeader) control.Origin {
	return control.Origin{UID: in.Uid, GID: in.Gid, PID: in.Pid, Entry: fs.handle(in.NodeId)}
}
