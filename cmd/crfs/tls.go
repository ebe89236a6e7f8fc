package main

import (
	"crypto/tls"
	"errors"
	"log/slog"
	"path/filepath"
	"strings"

	"github.com/urfave/cli/v2"

	"github.com/crfs/crfs/internal/cli/certs"
	"github.com/crfs/crfs/internal/cli/cmdline"
	"github.com/crfs/crfs/internal/rpc/link"
)

func tlsFlags() []cli.Flag {
	return []cli.Flag{
		&cli.StringFlag{Name: "tls-ca", DefaultText: "the system's", Usage: "at a tls:// URL, trust the authorities in the PEM `FILE`"},
		&cli.StringFlag{Name: "tls-cert", Usage: "show a server that asks the certificate in the PEM `FILE`"},
		&cli.StringFlag{Name: "tls-key", Usage: "take that certificate's private key from the PEM `FILE`"},
	}
}

// tlsOption returns what the flags make of [client.Options].TLS.
func tlsOption(c *cli.Context, log *slog.Logger) (_ func() *tls.Config, err error) {
	files := certs.Files{Cert: c.String("tls-cert"), Key: c.String("tls-key"), CA: c.String("tls-ca")}
	if files == (certs.Files{}) {
		return nil, nil
	}
	// A server on shm may have data servers on TLS.
	if len(link.OnlyPrivate(strings.Split(c.String("server"), ","))) == 0 {
		return nil, cmdline.Usage(errors.New("nothing would be encrypted; give --server a tls:// URL, or leave the --tls flags out"))
	}
	for _, path := range []*string{&files.Cert, &files.Key, &files.CA} {
		if *path != "" && err == nil {
			*path, err = filepath.Abs(*path) // a mount leaves its directory
		}
	}
	if err != nil {
		return nil, err
	}
	return files.Follow(log)
}
