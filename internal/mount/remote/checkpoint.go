package remote

import (
	"context"

	"github.com/crfs/crfs/internal/rpc/crfsproto"
	"github.com/crfs/crfs/internal/vfs"
)

var _ vfs.Checkpointer = (*FS)(nil)

func (fs *FS) Checkpoint(who vfs.Cred, request vfs.CheckpointRequest) (vfs.CheckpointReply, error) {
	args, proc := crfsproto.CheckpointRequest(request), crfsproto.ProcCheckpointQuery
	if request.Op.Mutates() {
		proc = crfsproto.ProcCheckpointChange
	}
	var reply crfsproto.CheckpointReply
	err := fs.do(context.Background(), call{
		proc: proc, who: who, args: &args, results: &reply, maxResults: args.MaxResults(), changes: request.Op.Mutates(),
	})
	return vfs.CheckpointReply(reply), err
}
