package daemon

import (
	"context"
	"errors"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/crfs/crfs/internal/rpc/link"
	"github.com/crfs/crfs/internal/rpc/nfs3"
	"github.com/crfs/crfs/internal/rpc/portmap"
)

const (
	exampleMountPoint = "/mnt"
	rpcbindTimeout    = 5 * time.Second
)

// MountCommands returns the shell commands that mount each export.
func (d *Daemon) MountCommands() (commands []string) {
	if d.config.isDataServer() {
		return nil
	}
	var urls []link.URL
	for _, listener := range d.stack.Listeners {
		urls = append(urls, d.asClientsSeeIt(listener.URL()))
	}
	// A stock client makes its MOUNT call over TCP, even to mount over RDMA.
	tcp := slices.IndexFunc(urls, func(url link.URL) bool { return url.Scheme == link.TCP })
	for _, export := range d.config.Exports {
		for _, url := range urls {
			url.Export = strings.Trim(export.Name, "/")
			if export.RequireTLS && !url.Private() {
				continue
			}
			command := "crfs mount --server " + nfs3.ShellWord(url.String())
			if url.Scheme == link.TLS {
				command += d.config.tlsMountFlags()
			}
			if export.KeyFile != "" {
				command += " --key-file " + nfs3.ShellWord(export.KeyFile)
			}
			commands = append(commands, command+" "+exampleMountPoint)
			if !url.Private() && export.KeyFile == "" && tcp >= 0 {
				target := nfs3.Target{RDMA: url.Scheme == link.RDMA, Host: url.Host, Port: url.Port, MountPort: urls[tcp].Port, Export: url.Export}
				if urls[tcp].Host != url.Host {
					target.MountHost = urls[tcp].Host
				}
				commands = append(commands, target.MountCommand(exampleMountPoint))
			}
		}
	}
	return commands
}

func isWildcard(url link.URL) bool {
	address, _ := netip.ParseAddr(url.Host)
	return url.Scheme != link.SHM && (url.Host == "" || address.IsUnspecified())
}

// asClientsSeeIt puts a name in the place of an address that means "any".
func (d *Daemon) asClientsSeeIt(url link.URL) link.URL {
	if !isWildcard(url) {
		return url
	}
	url.Host = "localhost"
	if url.Scheme != link.TCP || slices.ContainsFunc(d.config.Exports, func(e Export) bool { return len(e.Allow) > 0 }) {
		url.Host = hostName()
	}
	return url
}

// register tells this host's rpcbind, if one runs, of the first TCP listener.
// Clients that name the ports do without it, so a failure is only logged.
func (d *Daemon) register() {
	tcp := slices.IndexFunc(d.stack.Listeners, func(l *link.Listener) bool { return l.URL().Scheme == link.TCP })
	if tcp < 0 || d.config.NoRpcbind || d.config.isDataServer() {
		return
	}
	url := d.stack.Listeners[tcp].URL()
	address, err := netip.ParseAddr(url.Host)
	if err != nil {
		address = netip.IPv4Unspecified()
	}
	ctx, cancel := context.WithTimeout(context.Background(), rpcbindTimeout)
	defer cancel()
	d.registration, err = portmap.Register(ctx, portmap.LocalSocket, netip.AddrPortFrom(address, uint16(url.Port)),
		portmap.Program{Number: nfs3.Program, Version: nfs3.Version}, portmap.Program{Number: nfs3.MountProgram, Version: nfs3.Version})
	if err != nil && !errors.Is(err, portmap.ErrAbsent) {
		d.log.Warn("not registered with rpcbind, so stock clients must name the ports", "error", err)
	}
}

func (d *Daemon) unregister() {
	if d.registration == nil {
		return
	}
	ctx, cancel := context.WithTimeout(context.Background(), rpcbindTimeout)
	defer cancel()
	if err := d.registration.Unregister(ctx); err != nil {
		d.log.Warn("still registered with rpcbind", "error", err)
	}
}
