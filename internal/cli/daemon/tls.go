package daemon

import (
	"crypto/tls"
	"errors"
	"reflect"
	"slices"
	"strings"

	"github.com/crfs/crfs/internal/cli/certs"
	"github.com/crfs/crfs/internal/rpc/link"
	"github.com/crfs/crfs/internal/rpc/nfs3"
)

func (c Config) tlsFiles() certs.Files {
	return certs.Files{Cert: c.TLSCert, Key: c.TLSKey, CA: c.TLSCA}
}

// checkTLS reports settings that would not work, or would encrypt less than they seem to.
func (c Config) checkTLS() error {
	if _, err := c.tlsFiles().Load(); err != nil {
		return err
	}
	// Check reports the errors of URLs.
	listening, _ := c.listenURLs()
	dialled, _ := link.ParseList(strings.Join(c.Join, ",") + c.Mirror) // no server has both
	demanded := slices.ContainsFunc(c.Exports, func(e Export) bool { return e.RequireTLS })
	switch {
	case link.AnyTLS(listening) && c.TLSCert == "":
		return errors.New("a tls:// listener needs --tls-cert and --tls-key")
	case c.tlsFiles() != certs.Files{} && !link.AnyTLS(listening) && !link.AnyTLS(dialled):
		return errors.New("nothing would be encrypted; listen on a tls:// URL, or leave the --tls flags out")
	case demanded && !link.AnyTLS(listening):
		return errors.New("an export demands TLS, so give --listen a tls:// URL")
	case demanded && len(dialled) > 0 && !dialled[0].Private():
		return errors.New("an export demands TLS, so give --mirror a tls:// URL")
	case c.Mirror != "" && link.AnyTLS(dialled) && !slices.ContainsFunc(listening, link.URL.Private):
		return errors.New("the other server must call this one back by TLS, so give --listen a tls:// URL")
	}
	return nil
}

// renewed returns the keys whose files hold something else than they did.
func renewed(before, after *tls.Config) (keys []string) {
	chain := func(c *tls.Config) [][]byte {
		if len(c.Certificates) == 0 {
			return nil
		}
		return c.Certificates[0].Certificate
	}
	if !reflect.DeepEqual(chain(before), chain(after)) {
		keys = append(keys, "tls_cert")
	}
	if !before.RootCAs.Equal(after.RootCAs) {
		keys = append(keys, "tls_ca")
	}
	return keys
}

// tlsMountFlags returns what a mount needs beside a tls:// URL.
func (c Config) tlsMountFlags() string {
	if c.TLSCA == "" {
		return ""
	}
	return " --tls-ca " + nfs3.ShellWord(c.TLSCA) + " --tls-cert CLIENT.pem --tls-key CLIENT.key"
}
