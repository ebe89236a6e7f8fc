package daemon

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/pelletier/go-toml/v2/unstable"

	"github.com/crfs/crfs/internal/cli/size"
	"github.com/crfs/crfs/internal/cli/stack"
	"github.com/crfs/crfs/internal/rpc/link"
	"github.com/crfs/crfs/server"
)

const defaultScrubEvery, defaultHandover = 7 * 24 * time.Hour, time.Minute

// Config describes a server. Its tags are the keys of the configuration file,
// and zero always means the default.
type Config struct {
	Store      string     `toml:"store" json:"store"`
	Size       size.Bytes `toml:"size" json:"size_bytes"`
	Listen     []string   `toml:"listen" json:"listen"`
	Metrics    string     `toml:"metrics" json:"metrics"`
	NoRpcbind  bool       `toml:"no_rpcbind" json:"no_rpcbind"`
	Lease      Duration   `toml:"lease" json:"lease"`
	Grace      Duration   `toml:"grace" json:"grace"`
	ScrubEvery Duration   `toml:"scrub_every" json:"scrub_every"`
	// ReadAfterWriteIsDurable is the operator's word about the platform.
	ReadAfterWriteIsDurable bool     `toml:"read_after_write_is_durable" json:"read_after_write_is_durable"`
	Limits                  Limits   `toml:"limits" json:"limits"`
	Drain                   Drain    `toml:"drain" json:"drain"`
	Exports                 []Export `toml:"export" json:"exports"`

	TLSCert string `toml:"tls_cert" json:"tls_cert"`
	TLSKey  string `toml:"tls_key" json:"tls_key"`
	TLSCA   string `toml:"tls_ca" json:"tls_ca"`

	// Mirror is the URL of the other server of a pair, and Etcd what decides
	// which of the two is the primary.
	Mirror          string   `toml:"mirror" json:"mirror"`
	Etcd            []string `toml:"etcd" json:"etcd"`
	FailoverTimeout Duration `toml:"failover_timeout" json:"failover_timeout"`

	// ClusterKeyFile makes a name server or, with Join, a data server.
	ClusterKeyFile        string   `toml:"cluster_key_file" json:"cluster_key_file"`
	NoData                bool     `toml:"no_data" json:"no_data"`
	RebuildAfter          Duration `toml:"rebuild_after" json:"rebuild_after"`
	Join                  []string `toml:"join" json:"join"`
	Advertise             []string `toml:"advertise" json:"advertise"`
	FailureDomain         string   `toml:"failure_domain" json:"failure_domain"`
	Handover              Duration `toml:"handover" json:"handover"`
	NoHandover            bool     `toml:"no_handover" json:"no_handover"`
	Ephemeral             bool     `toml:"ephemeral" json:"ephemeral"`
	AcceptOlderNameServer bool     `toml:"accept_older_name_server" json:"accept_older_name_server"`
}

// Export is a tree of the store and who may reach it.
type Export struct {
	Name         string     `toml:"name" json:"name"`
	Allow        []Network  `toml:"allow" json:"allow"`
	ReadOnly     bool       `toml:"read_only" json:"read_only"`
	NoRootSquash bool       `toml:"no_root_squash" json:"no_root_squash"`
	Quota        size.Bytes `toml:"quota" json:"quota_bytes"`
	Copies       int        `toml:"copies" json:"copies"`
	MaxCopies    int        `toml:"max_copies" json:"max_copies"`
	KeyFile      string     `toml:"key_file" json:"key_file"`
	RequireTLS   bool       `toml:"require_tls" json:"require_tls"`

	// UserQuota and GroupQuota are the defaults. Users and Groups depart from them, by name or number.
	UserQuota  Quota            `toml:"user_quota" json:"user_quota"`
	GroupQuota Quota            `toml:"group_quota" json:"group_quota"`
	Users      map[string]Quota `toml:"users" json:"users"`
	Groups     map[string]Quota `toml:"groups" json:"groups"`
}

// Drain says where committed checkpoints are copied.
type Drain struct {
	Location string     `toml:"location" json:"location"`
	Rate     size.Bytes `toml:"rate" json:"bytes_per_second"`
	Parallel int        `toml:"parallel" json:"parallel"`
}

// Limits bounds the server's memory.
type Limits struct {
	Memory      size.Bytes `toml:"memory" json:"memory_bytes"`
	Buffers     size.Bytes `toml:"buffers" json:"buffers_bytes"`
	Metadata    size.Bytes `toml:"metadata" json:"metadata_bytes"`
	Connections int        `toml:"connections" json:"connections"`
	Sessions    int        `toml:"sessions" json:"sessions"`
	OpenFiles   int        `toml:"open_files" json:"open_files"`
	Locks       int        `toml:"locks" json:"locks"`
}

// Duration is a time.Duration that is written like "30s".
type Duration struct{ time.Duration }

// UnmarshalText implements encoding.TextUnmarshaler.
func (d *Duration) UnmarshalText(text []byte) (err error) {
	if d.Duration, err = time.ParseDuration(strings.TrimSpace(string(text))); err != nil {
		// This type of error lets the parser name the line of a bare number too.
		return unstable.NewParserError(text, `%q is not a duration; write one like "30s" or "2m"`, text)
	}
	return nil
}

// MarshalText implements encoding.TextMarshaler.
func (d Duration) MarshalText() ([]byte, error) { return []byte(d.String()), nil }

// Network is a range of addresses, or one address.
type Network struct{ netip.Prefix }

// UnmarshalText implements encoding.TextUnmarshaler.
func (n *Network) UnmarshalText(text []byte) error {
	spelled := strings.TrimSpace(string(text))
	prefix, err := netip.ParsePrefix(spelled)
	if address, addressErr := netip.ParseAddr(spelled); addressErr == nil {
		prefix, err = address.Prefix(address.BitLen())
	}
	if err != nil {
		return fmt.Errorf("%q is not a network; write one like 10.0.0.0/24 or 10.0.0.7", text)
	}
	n.Prefix = prefix.Masked()
	return nil
}

// Check reports the first mistake in c, and touches nothing.
func (c Config) Check() error {
	_, listenErr := c.listenURLs()
	_, pairErr := c.pairConfig()
	stackConfig, err := c.stackConfig(nil)
	switch {
	case c.Store == "":
		return errors.New("no store is named; give --store PATH")
	case min(c.Size, c.Limits.Buffers, c.Limits.Metadata) < 0 || c.Limits.Connections < 0:
		return errors.New("a size or a limit cannot be negative")
	case min(c.ScrubEvery.Duration, c.Handover.Duration) < 0:
		return errors.New("a duration cannot be negative")
	}
	if err := cmp.Or(listenErr, c.Limits.checkMemory(), c.checkMember(), pairErr, c.checkTLS(), err); err != nil {
		return err
	}
	return stackConfig.Server.Check()
}

func (c Config) listenURLs() ([]link.URL, error) {
	if len(c.Listen) == 0 {
		return []link.URL{{Scheme: link.SHM, Socket: defaultSocket()}}, nil
	}
	var urls []link.URL
	for _, text := range c.Listen {
		url, err := link.Parse(text)
		if err != nil {
			return nil, err
		}
		if url.Export != "" {
			return nil, fmt.Errorf("%s names an export, but a listener serves them all; leave the name out", text)
		}
		urls = append(urls, url)
	}
	return urls, nil
}

// defaultSocket returns where a server of this user listens unless told.
func defaultSocket() string {
	dir := filepath.Join(os.TempDir(), fmt.Sprintf("crfs-%d", os.Geteuid()))
	if runtimeDir := os.Getenv("XDG_RUNTIME_DIR"); os.Geteuid() == 0 {
		dir = "/run/crfs"
	} else if filepath.IsAbs(runtimeDir) {
		dir = filepath.Join(runtimeDir, "crfs")
	}
	return filepath.Join(dir, "crfsd.sock")
}

func (c Config) stackConfig(log *slog.Logger) (stack.Config, error) {
	clusterKey, err := stack.ReadKey(c.ClusterKeyFile)
	if err != nil {
		return stack.Config{}, err
	}
	config := server.Config{
		Cluster:                 server.Cluster{Key: clusterKey, NoData: c.NoData, RebuildAfter: c.RebuildAfter.Duration},
		Lease:                   c.Lease.Duration,
		Grace:                   c.Grace.Duration,
		ReadAfterWriteIsDurable: c.ReadAfterWriteIsDurable,
		Limits:                  server.Limits{Sessions: c.Limits.Sessions, Opens: c.Limits.OpenFiles, Locks: c.Limits.Locks},
		Drain:                   server.Drain{Location: c.Drain.Location, BytesPerSecond: int64(c.Drain.Rate), Parallel: c.Drain.Parallel},
		Logger:                  log,
	}
	for _, e := range c.Exports {
		key, err := stack.ReadKey(e.KeyFile)
		if err != nil {
			return stack.Config{}, err
		}
		if key != nil && bytes.Equal(key, clusterKey) {
			return stack.Config{}, fmt.Errorf("%s holds the cluster key, which mounts must not have; give the export a key of its own", e.KeyFile)
		}
		export := server.Export{
			Name: strings.Trim(e.Name, "/"), ReadOnly: e.ReadOnly, NoRootSquash: e.NoRootSquash, Key: key, RequireTLS: e.RequireTLS,
			QuotaBytes: int64(e.Quota), Copies: e.Copies, MaxCopies: e.MaxCopies,
		}
		if export.Quotas, err = e.quotas(); err != nil {
			return stack.Config{}, fmt.Errorf("export %q: %w", export.Name, err)
		}
		for _, network := range e.Allow {
			export.Allow = append(export.Allow, network.Prefix)
		}
		config.Exports = append(config.Exports, export)
	}
	return stack.Config{Server: config, MetadataBytes: int64(c.Limits.Metadata), ScrubEvery: cmp.Or(c.ScrubEvery.Duration, defaultScrubEvery)}, nil
}
