package daemon

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/crfs/crfs/internal/cli/stack"
	"github.com/crfs/crfs/internal/rpc/crfsproto"
	"github.com/crfs/crfs/internal/rpc/link"
	"github.com/crfs/crfs/internal/store/dataserver"
)

func (c Config) isDataServer() bool { return len(c.Join) > 0 }

// checkMember reports a mistake in the settings that make a data server.
func (c Config) checkMember() error {
	if !c.isDataServer() {
		if len(c.Advertise) > 0 || c.FailureDomain != "" || c.AcceptOlderNameServer || c.Ephemeral || c.NoHandover || c.Handover.Duration != 0 {
			return errors.New("--advertise, --failure-domain, --ephemeral, --handover and --accept-older-name-server are for a data server; give --join too, or leave them out")
		}
		return nil
	}
	hasRules := func(e Export) bool {
		return e.Name != "" || len(e.Allow) > 0 || e.ReadOnly || e.NoRootSquash || e.hasQuota() || e.KeyFile != "" || e.RequireTLS || e.Copies+e.MaxCopies != 0
	}
	switch {
	case c.ClusterKeyFile == "":
		return errors.New("--join needs --cluster-key-file, with a copy of the name server's")
	case c.Ephemeral && c.Size == 0:
		return errors.New("an ephemeral server makes a new store at each start; give it a --size")
	case len(c.Listen) == 0:
		return errors.New("a data server needs a --listen that the mounts can reach")
	case c.NoData || c.RebuildAfter.Duration != 0 || c.Mirror != "" || len(c.Etcd) > 0 || c.FailoverTimeout.Duration != 0 || c.Drain != Drain{} || slices.ContainsFunc(c.Exports, hasRules):
		return errors.New("a data server has no exports, mirror, drain, --rebuild-after or --no-data of its own; set those on the name server")
	case max(len(c.Advertise), len(c.Listen)) > crfsproto.MaxURLs:
		return fmt.Errorf("a data server has at most %d URLs", crfsproto.MaxURLs)
	case len(c.FailureDomain) > crfsproto.MaxText:
		return fmt.Errorf("the name of a failure domain has at most %d bytes", crfsproto.MaxText)
	}
	return c.checkMemberURLs()
}

func (c Config) checkMemberURLs() error {
	listening, _ := c.listenURLs() // Check reports its error
	for i, text := range slices.Concat(c.Join, c.Advertise) {
		url, err := link.Parse(strings.TrimSpace(text))
		sameAddress := func(own link.URL) bool { return own.Scheme == url.Scheme && own.Address() == url.Address() }
		samePort := func(own link.URL) bool { return own.Scheme == url.Scheme && own.Port == url.Port }
		switch joins := i < len(c.Join); {
		case err != nil:
			return err
		case url.Export != "":
			return fmt.Errorf("%s names an export, but a data server serves them all; leave the name out", text)
		case url.Scheme != link.SHM && (url.Port == 0 || isWildcard(url)):
			return fmt.Errorf("%s cannot be dialled; give it a host and a port", text)
		case joins && slices.ContainsFunc(listening, sameAddress):
			return fmt.Errorf("%s is where this server listens; give --join the name server's URL", text)
		case !joins && url.DefaultPort && !slices.ContainsFunc(listening, samePort):
			return fmt.Errorf("%s names no port, and this server does not listen on %d; add the port to --advertise", text, url.Port)
		}
	}
	return nil
}

func (d *Daemon) serveData(ctx context.Context, config stack.Config) error {
	return d.stack.ServeData(ctx, config, dataserver.Config{
		Key: config.Server.Cluster.Key, Join: d.config.Join, Advertise: d.advertised(), Domain: d.domain(),
		Dial:      link.DialOptions{TLS: d.certificates.Load},
		Ephemeral: d.config.Ephemeral, AcceptOlder: d.config.AcceptOlderNameServer, Waiting: func(why error) { d.unjoined.Store(&why) },
	})
}

// HandOver has the data that only this data server holds copied to others. It precedes Close.
func (d *Daemon) HandOver() {
	if !d.config.isDataServer() || d.config.NoHandover {
		return
	}
	if err := d.stack.Serving().Data.Leave(cmp.Or(d.config.Handover.Duration, defaultHandover)); err != nil {
		d.log.Warn("stopping with data that may be only here; keep this store", "why", err)
	}
}
