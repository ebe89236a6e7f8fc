package doctor

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"github.com/crfs/crfs/internal/mount/remote"
	"github.com/crfs/crfs/internal/rpc/link"
	"github.com/crfs/crfs/internal/rpc/oncrpc"
)

// DataServers connects to those that a name server would have this node write to.
// It finds nothing at a lone server, nor at one that does not answer, which is for [Server] to say.
func DataServers(ctx context.Context, urls []link.URL, key []byte, certificates oncrpc.TLS) (findings []Finding) {
	const check = "data-servers"
	ctx, cancel := context.WithTimeout(ctx, 15*time.Second)
	defer cancel()
	linking := link.Options{DialOptions: link.DialOptions{TLS: certificates}, Timeout: 5 * time.Second, Logger: slog.New(slog.DiscardHandler)}
	fs, err := remote.Dial(ctx, urls, remote.Options{Key: key, Link: linking})
	if err != nil {
		return nil
	}
	all, err := fs.ReachDataServers(ctx)
	if err = errors.Join(err, fs.Close()); err != nil {
		return []Finding{{check, Warn, "cannot list them: " + err.Error(), "name an export that this node may write to"}}
	}
	for _, reach := range all {
		if reach.Err != nil {
			findings = append(findings, Finding{
				check, Warn, fmt.Sprintf("the name server would have to relay for server %d: %v", reach.Server, reach.Err),
				"open that server's port to this node, or give it an --advertise that this node can dial",
			})
		}
	}
	if len(all) > 0 && findings == nil {
		return []Finding{{check, OK, fmt.Sprintf("this node reaches %d of %[1]d that take new data", len(all)), ""}}
	}
	return findings
}
