package daemon

import (
	"bytes"
	"crypto/tls"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strings"

	"github.com/crfs/crfs/internal/cli/stack"
	"github.com/crfs/crfs/internal/sys/chans"
	"github.com/crfs/crfs/server"
)

// ErrUnchanged marks a reload that the server has refused.
var ErrUnchanged = errors.New("nothing was changed")

// Reloaded says what a reload found changed, by the keys of the configuration file.
type Reloaded struct {
	Applied     []string `json:"applied"`
	NeedRestart []string `json:"need_restart"`
}

// settings are those in force.
type settings struct {
	asked Config       // with zero for a default
	stack stack.Config // with the keys that its files held
	tls   *tls.Config
}

// settle reads the key files of c, and gives it the limits on memory that suit this server.
func (d *Daemon) settle(c Config) (settings, Limits, error) {
	hostBytes, err := hostMemory()
	if err != nil {
		return settings{}, Limits{}, err
	}
	settled := c
	if d.stack.Listeners != nil { // the buffers have been mapped
		settled.Limits.Buffers = d.config.Limits.Buffers
		if err := settled.Limits.checkMemory(); err != nil {
			return settings{}, Limits{}, err
		}
	}
	settled.Limits = settled.settledLimits(d.stack.Device.Info(), hostBytes)
	config, err := settled.stackConfig(d.log)
	config.Server.TLS = d.certificates.Load
	certificates, tlsErr := c.tlsFiles().Load()
	return settings{c, config, certificates}, settled.Limits, errors.Join(err, tlsErr)
}

// withLive returns c with those settings of next that a running server can take.
func (c Config) withLive(next Config) Config {
	next.Limits.Buffers = c.Limits.Buffers
	c.Exports, c.Limits, c.Drain.Rate = next.Exports, next.Limits, next.Drain.Rate
	c.TLSCert, c.TLSKey, c.TLSCA = next.TLSCert, next.TLSKey, next.TLSCA
	return c
}

// Reload reads the configuration again, and logs the outcome as asked for by someone.
// If it fails, nothing has changed.
func (d *Daemon) Reload(by string) (Reloaded, error) {
	outcome, err := d.reload()
	if d.reloadFailed.Store(err != nil); err != nil {
		d.log.Error("refused to reload, and changed nothing", "by", by, "error", err)
		return outcome, fmt.Errorf("%w: %w", ErrUnchanged, err)
	}
	d.log.Info("reloaded the configuration", "by", by, "applied", strings.Join(outcome.Applied, "; "))
	if len(outcome.NeedRestart) > 0 {
		d.log.Warn("some settings take effect only at a restart", "settings", strings.Join(outcome.NeedRestart, ", "))
	}
	return outcome, nil
}

func (d *Daemon) reload() (Reloaded, error) {
	if !chans.Closed(d.started) {
		return Reloaded{}, errors.New("the server is still starting; try again when it serves")
	}
	d.reloading.Lock()
	defer d.reloading.Unlock()
	wanted, err := d.source()
	if err != nil {
		return Reloaded{}, err
	}
	last := d.settings
	merged := last.asked.withLive(wanted)
	needRestart := differences("", reflect.ValueOf(merged.withDefaults()), reflect.ValueOf(wanted.withDefaults()))
	if err := merged.Check(); err != nil {
		return Reloaded{}, fmt.Errorf("without a restart for %s: %w", strings.Join(needRestart, ", "), err)
	}
	next, limits, err := d.settle(merged)
	if err != nil {
		return Reloaded{}, err
	}
	if !bytes.Equal(next.stack.Server.Cluster.Key, last.stack.Server.Cluster.Key) && !slices.Contains(needRestart, "cluster_key_file") {
		needRestart = append(needRestart, "cluster_key_file")
	}
	next.stack.Server.Cluster.Key = last.stack.Server.Cluster.Key
	if err := d.stack.Reload(next.stack, merged.withDefaults().Limits.Connections); err != nil {
		return Reloaded{}, err
	}
	limitHeap(limits)
	d.settings = next
	d.certificates.Store(next.tls)
	return Reloaded{Applied: last.differences(next), NeedRestart: needRestart}, nil
}

func (s settings) differences(next settings) []string {
	a, b := s.asked.withDefaults(), next.asked.withDefaults()
	before, after := a.Exports, b.Exports
	a.Exports, b.Exports = nil, nil
	changes := differences("", reflect.ValueOf(a), reflect.ValueOf(b))
	for _, key := range renewed(s.tls, next.tls) {
		if !slices.Contains(changes, key) {
			changes = append(changes, key)
		}
	}
	find := func(in settings, name string) int {
		return slices.IndexFunc(in.stack.Server.Exports, func(e server.Export) bool { return e.Name == name })
	}
	for i, e := range next.stack.Server.Exports {
		was, prefix := find(s, e.Name), fmt.Sprintf("export %q: ", e.Name)
		if was < 0 {
			changes = append(changes, prefix+"added")
			continue
		}
		changes = append(changes, differences(prefix, reflect.ValueOf(before[was]), reflect.ValueOf(after[i]))...)
		if before[was].KeyFile == after[i].KeyFile && !bytes.Equal(s.stack.Server.Exports[was].Key, e.Key) {
			changes = append(changes, prefix+"key_file")
		}
	}
	for _, e := range s.stack.Server.Exports {
		if find(next, e.Name) < 0 {
			changes = append(changes, fmt.Sprintf("export %q: removed", e.Name))
		}
	}
	return changes
}

// differences returns the keys at which two tables of settings differ.
func differences(prefix string, a, b reflect.Value) (keys []string) {
	for field, value := range a.Fields() {
		key, other := prefix+field.Tag.Get("toml"), b.FieldByIndex(field.Index)
		switch kind := value.Kind(); {
		case isTable(field.Type):
			keys = append(keys, differences(key+".", value, other)...)
		case (kind == reflect.Slice || kind == reflect.Map) && value.Len()+other.Len() == 0:
		case !reflect.DeepEqual(value.Interface(), other.Interface()):
			keys = append(keys, key)
		}
	}
	return keys
}
