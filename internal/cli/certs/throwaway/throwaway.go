// Package throwaway issues certificates for tests and benchmarks.
package throwaway

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"errors"
	"net"
	"os"
	"path/filepath"
	"time"

	"github.com/crfs/crfs/internal/cli/certs"
)

// CA is an authority whose key is never stored.
type CA struct {
	File string

	dir  string
	cert *x509.Certificate
	key  *ecdsa.PrivateKey
}

// NewCA makes one, which keeps its files in dir.
func NewCA(dir string) (*CA, error) {
	ca := &CA{dir: dir}
	template := &x509.Certificate{IsCA: true, BasicConstraintsValid: true, KeyUsage: x509.KeyUsageCertSign}
	files, err := ca.sign(template, 24*time.Hour)
	ca.File = files.Cert
	return ca, errors.Join(err, os.Remove(files.Key))
}

// Issue makes a certificate for a host, as server and as client. With a negative life it has expired.
func (ca *CA) Issue(host string, life time.Duration) (certs.Files, error) {
	template := &x509.Certificate{DNSNames: []string{host}, ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth, x509.ExtKeyUsageClientAuth}}
	if address := net.ParseIP(host); address != nil {
		template.DNSNames, template.IPAddresses = nil, []net.IP{address}
	}
	return ca.sign(template, life)
}

// sign makes the first certificate the CA's own.
func (ca *CA) sign(template *x509.Certificate, life time.Duration) (certs.Files, error) {
	name := rand.Text()
	template.Subject, template.NotBefore, template.NotAfter = pkix.Name{CommonName: name}, time.Now().Add(-24*time.Hour), time.Now().Add(life)
	files := certs.Files{Cert: filepath.Join(ca.dir, name+".pem"), Key: filepath.Join(ca.dir, name+".key"), CA: ca.File}
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return files, err
	}
	if ca.cert == nil {
		ca.cert, ca.key = template, key
	}
	cert, certErr := x509.CreateCertificate(rand.Reader, template, ca.cert, key.Public(), ca.key)
	secret, keyErr := x509.MarshalPKCS8PrivateKey(key)
	return files, errors.Join(certErr, keyErr,
		os.WriteFile(files.Cert, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: cert}), 0o644),
		os.WriteFile(files.Key, pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: secret}), 0o600))
}

// Flags returns the flags of crfs and crfsd that name files.
func Flags(files certs.Files) (flags []string) {
	if files.Cert != "" {
		flags = []string{"--tls-cert", files.Cert, "--tls-key", files.Key}
	}
	if files.CA != "" {
		flags = append(flags, "--tls-ca", files.CA)
	}
	return flags
}
