package daemon

import (
	"cmp"
	"slices"

	"github.com/crfs/crfs/internal/cli/monitor"
	"github.com/crfs/crfs/internal/cli/stack"
	"github.com/crfs/crfs/internal/store/checkpoint"
	"github.com/crfs/crfs/persist"
	"github.com/crfs/crfs/server"
)

// Service is what a server that holds the names says of its users.
type Service struct {
	server.Activity
	Space   server.Space     `json:"space"`
	Exports []ExportUsage    `json:"exports"`
	Drain   checkpoint.Queue `json:"drain"`
}

// ExportUsage lists those who hold most of an export first.
type ExportUsage struct {
	server.ExportStats
	Users   []Account           `json:"users"`
	Groups  []Account           `json:"groups"`
	Parents []checkpoint.Parent `json:"parents"`
}

// Account is what a user or a group holds. A quota of zero is none.
type Account struct {
	ID         uint32 `json:"id"`
	Name       string `json:"name,omitempty"` // the command fills it in, so that the server waits for no directory service
	Bytes      int64  `json:"bytes"`
	Files      int64  `json:"files"`
	QuotaBytes int64  `json:"quota_bytes"`
	QuotaFiles int64  `json:"quota_files"`
}

func largestFirst(accounts []persist.Account) (all []Account) {
	for _, a := range accounts {
		all = append(all, Account{ID: a.Owner.ID, Bytes: a.Used.Bytes, Files: a.Used.Files, QuotaBytes: a.Limit.Bytes, QuotaFiles: a.Limit.Files})
	}
	slices.SortStableFunc(all, func(a, b Account) int { return cmp.Compare(b.Bytes, a.Bytes) })
	return all
}

// service measures rates over a pause, in which the store may close. It returns nil on a data server or a standby.
func (d *Daemon) service(pause func()) *Service {
	var reading server.Reading
	first := d.stack.Serving()
	if first != nil && first.Server != nil {
		reading = first.Server.Reading()
	}
	pause()
	opened, release := d.stack.Hold()
	defer release()
	if opened == nil || opened.Server == nil {
		return nil
	}
	activity := opened.Server.Activity(reading)
	usage := opened.Server.Usage()
	s := &Service{Activity: activity, Space: usage.Space, Drain: usage.Drain}
	for _, e := range usage.Exports {
		s.Exports = append(s.Exports, ExportUsage{e.ExportStats, largestFirst(e.Users), largestFirst(e.Groups), e.Parents})
	}
	return s
}

// samples has no series for a user, a client or a path, so their number is bounded by the configuration.
func (d *Daemon) samples() []monitor.Sample {
	all := struct {
		stack.Stats
		ReloadFailed bool                 `json:"reload_failed" help:"Whether the last reload was refused, so that the configuration file is not in force."`
		Space        *server.Space        `json:"space"`
		Exports      []server.ExportStats `json:"export"`
	}{Stats: d.Stats(), ReloadFailed: d.reloadFailed.Load()}
	opened, release := d.stack.Hold()
	defer release()
	if opened != nil && opened.Server != nil {
		usage := opened.Server.Usage()
		all.Space = &usage.Space
		for _, e := range usage.Exports {
			all.Exports = append(all.Exports, e.ExportStats)
		}
	}
	return monitor.Flatten(all)
}
