// Package certs reads the files that --tls-cert, --tls-key and --tls-ca name.
package certs

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"sync/atomic"
)

// Files are PEM files. Any may be missing, but Cert and Key go together.
type Files struct{ Cert, Key, CA string }

// Load returns what suits both ends of a connection. With a CA, that alone is
// trusted, and clients need a certificate from it.
func (f Files) Load() (*tls.Config, error) {
	config := &tls.Config{}
	if (f.Cert == "") != (f.Key == "") {
		return nil, errors.New("--tls-cert and --tls-key go together; give both")
	}
	if f.Cert != "" {
		if info, err := os.Stat(f.Key); err == nil && info.Mode()&0o007 != 0 {
			return nil, fmt.Errorf("the key %s is open to every user; run chmod 600 on it", f.Key)
		}
		own, err := tls.LoadX509KeyPair(f.Cert, f.Key)
		if err != nil {
			return nil, fmt.Errorf("read the certificate %s and its key %s: %w", f.Cert, f.Key, err)
		}
		config.Certificates = []tls.Certificate{own}
	}
	if f.CA != "" {
		text, err := os.ReadFile(f.CA)
		if err != nil {
			return nil, fmt.Errorf("read the CA: %w", err)
		}
		trusted := x509.NewCertPool()
		if !trusted.AppendCertsFromPEM(text) {
			return nil, fmt.Errorf("%s holds no certificate; give --tls-ca a PEM file", f.CA)
		}
		config.RootCAs, config.ClientCAs, config.ClientAuth = trusted, trusted, tls.RequireAndVerifyClientCert
	}
	return config, nil
}

// Follow loads the files, and returns what loads them again for each connection.
// While they are unusable, as in the middle of a renewal, the last good ones serve.
func (f Files) Follow(log *slog.Logger) (func() *tls.Config, error) {
	config, err := f.Load()
	if err != nil {
		return nil, err
	}
	var good atomic.Pointer[tls.Config]
	good.Store(config)
	return func() *tls.Config {
		if config, err := f.Load(); err != nil {
			log.Warn("keeping the certificates that were last read", "error", err)
		} else {
			good.Store(config)
		}
		return good.Load()
	}, nil
}
