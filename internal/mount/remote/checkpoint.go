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
		Proc: proc, Who: who, Args: &args, Results: &reply, MaxResults: args.MaxResults(), Changes: request.Op.Mutates(),
	})
	return vfs.CheckpointReply(reply), err
}
