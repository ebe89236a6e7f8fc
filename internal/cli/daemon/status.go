package daemon

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/crfs/crfs/internal/cli/stack"
	"github.com/crfs/crfs/internal/store/cluster"
	"github.com/crfs/crfs/internal/sys/chans"
	"github.com/crfs/crfs/internal/vfs"
)

// Role is the part that a server plays.
type Role string

// The roles. A lone server and a name server may each be one of a pair.
const (
	LoneServer Role = "lone server"
	NameServer Role = "name server"
	DataServer Role = "data server"
)

// The states of a server that has no store open.
const (
	Starting cluster.State = "starting"
	Standby  cluster.State = "standby"
)

const usualWindow = 250 * time.Millisecond

// StatusCall says what to find out.
type StatusCall struct {
	Window  time.Duration // over which rates are measured; zero is a quarter of a second
	Service bool
}

// Status is what a running server says of itself.
type Status struct {
	Role       Role     `json:"role"`
	Store      string   `json:"store"`
	Mirror     string   `json:"mirror,omitempty"`      // how it stands with the other of its pair
	NameServer []string `json:"name_server,omitempty"` // of a data server
	// ShortFiles have fewer copies than their policy asks for. For DegradedFiles of them, no more can be made.
	ShortFiles    int `json:"files_short_of_copies"`
	DegradedFiles int `json:"files_degraded"`
	// Servers is this server and, after a name server, its data servers.
	Servers []cluster.Server `json:"servers"`
	// Service is nil on a data server and on a standby, and unless it is asked for.
	*Service
}

// CheckNameServer reports why the server cannot act for a cluster.
func (s Status) CheckNameServer() error {
	switch {
	case s.Role == LoneServer:
		return errors.New("this is a lone server, which has no data servers")
	case s.Role == DataServer:
		return fmt.Errorf("this is a data server; run the command beside its name server, %s", strings.Join(s.NameServer, " or "))
	case s.Servers[0].State == Standby:
		return errors.New("this is the standby of a pair; run the command beside the primary")
	case s.Servers[0].State == Starting:
		return fmt.Errorf("the name server is still starting: %w", vfs.ErrUnreachable)
	}
	return nil
}

// measuredStatus measures rates over a window. They are measured only when asked for, so that an idle server sleeps.
func (d *Daemon) measuredStatus(ctx context.Context, call StatusCall) Status {
	var rates traffic
	var service *Service
	measure := func() { rates = d.rates(ctx, cmp.Or(call.Window, usualWindow)) }
	if call.Service {
		service = d.service(measure)
	} else {
		measure()
	}
	status := d.status()
	status.Service, status.Servers[0].WriteRate, status.Servers[0].ReadRate = service, rates.write, rates.read
	return status
}

// status leaves out this server's own rates, which take time to measure.
func (d *Daemon) status() Status {
	status := Status{Role: LoneServer, Store: d.config.Store, NameServer: d.config.Join}
	switch {
	case d.config.isDataServer():
		status.Role = DataServer
	case d.config.ClusterKeyFile != "":
		status.Role = NameServer
	}
	self := cluster.Server{State: Starting, Since: d.began, URLs: d.advertised(), Domain: d.domain(), Survives: d.stack.Device.Info().Survives}
	if d.replica != nil {
		status.Mirror = d.replica.node.Status()
		if chans.Closed(d.started) {
			self.State = Standby
		}
	}
	opened, release := d.stack.Hold()
	defer release()
	if err := d.Health(); err != nil && (opened != nil || d.replica == nil) {
		self.Problem = err.Error()
	}
	var others []cluster.Server
	if opened != nil {
		stats := opened.Store.Stats()
		self.State, self.TotalBytes, self.FreeBytes, self.StoredBytes = cluster.Active, stats.CapacityBytes, stats.FreeBytes, stats.CapacityBytes-stats.FreeBytes
		if opened.Data != nil {
			self.ID = opened.Data.ID()
		} else {
			others = opened.Server.DataServers().Servers()
			all := opened.Server.DataServers().Stats()
			status.ShortFiles, status.DegradedFiles = all.ShortFiles, all.DegradedFiles
		}
	}
	status.Servers = append([]cluster.Server{self}, others...)
	return status
}

// advertised returns the URLs at which others reach this server.
func (d *Daemon) advertised() (urls []string) {
	for _, text := range d.config.Advertise {
		urls = append(urls, strings.TrimSpace(text))
	}
	for i := 0; len(d.config.Advertise) == 0 && i < len(d.stack.Listeners); i++ {
		url := d.stack.Listeners[i].URL()
		if isWildcard(url) {
			url.Host = hostName()
		}
		urls = append(urls, url.String())
	}
	return urls
}

func (d *Daemon) domain() string { return cmp.Or(d.config.FailureDomain, hostName()) }

func hostName() string {
	name, _ := os.Hostname() // without one, localhost is all there is
	return cmp.Or(name, "localhost")
}

// traffic is bytes, or bytes a second.
type traffic struct{ write, read float64 }

// trafficOf leaves out what a name server only hears of: its store counts that as written too.
func trafficOf(stats stack.Stats) traffic {
	switch s := stats.Server; {
	case s != nil:
		return traffic{
			float64(s.StagedWriteBytes + s.InPlaceWriteBytes + s.DirectWriteBytes + s.NFS.WrittenBytes),
			float64(s.StagedReadBytes + s.InPlaceReadBytes + s.DirectReadBytes + s.NFS.ReadBytes),
		}
	case stats.Store != nil:
		return traffic{float64(stats.Store.WrittenBytes), float64(stats.Store.ReadBytes)}
	}
	return traffic{}
}

func (d *Daemon) rates(ctx context.Context, window time.Duration) traffic {
	before, began := trafficOf(d.stack.Stats()), time.Now()
	chans.Sleep(ctx.Done(), window)
	after, seconds := trafficOf(d.stack.Stats()), time.Since(began).Seconds()
	// A store that has been opened again counts from zero.
	return traffic{max(0, after.write-before.write) / seconds, max(0, after.read-before.read) / seconds}
}
