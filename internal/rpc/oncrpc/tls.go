package oncrpc

import (
	"bufio"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"net"
	"time"
)

// TLS gives the certificates for one connection, so that they can be renewed.
type TLS func() *tls.Config

// ErrNeedsTLS is how a server answers a plain call that it would take by TLS.
var ErrNeedsTLS = errors.New("the server demands TLS; give it a tls:// URL")

const (
	// alpn names what follows the handshake: welcome from the server, and then records.
	alpn = "crfs"
	// In TLS 1.3 a client's handshake ends before the server has seen its certificate.
	// By waiting for this byte it hears a refusal while it is still dialling.
	welcome = 1

	handshakeTimeout = 10 * time.Second
	handshakeRecord  = 22 // a TLS client's first byte, and too much for a record's mark
)

func (t TLS) config() *tls.Config {
	config := &tls.Config{}
	if t != nil {
		if given := t(); given != nil {
			config = given.Clone()
		}
	}
	config.MinVersion, config.NextProtos, config.DynamicRecordSizingDisabled = tls.VersionTLS13, []string{alpn}, true
	config.SessionTicketsDisabled = true // a ticket would outlast a change of CA
	return config
}

// DialTLS is DialTCP with encryption. The server must have a certificate for
// the host in address. A nil certificates trusts the system's authorities.
func DialTLS(ctx context.Context, address string, certificates TLS, meter *Meter) (Monitored, error) {
	config := certificates.config()
	if config.ServerName == "" {
		config.ServerName, _, _ = net.SplitHostPort(address) // the dial reports a bad one
	}
	if len(config.Certificates) == 1 && config.GetClientCertificate == nil {
		// Otherwise one from the wrong CA is held back, and is reported as missing.
		config.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return &config.Certificates[0], nil }
	}
	socket, err := dialSocket(ctx, address, false)
	if err != nil {
		return nil, err
	}
	conn := newTLSConn(socket, nil, config, tls.Client)
	stop := context.AfterFunc(ctx, func() { _ = socket.Close() }) // the read reports it
	var first [1]byte
	_, err = io.ReadFull(conn, first[:])
	switch {
	case !stop():
		return nil, context.Cause(ctx)
	case err != nil:
		err = explainHandshake(err)
	case first[0] != welcome || conn.ConnectionState().NegotiatedProtocol != alpn:
		err = errors.New("it speaks TLS, but is not crfsd; check the port")
	default:
		return newStreamConn(conn, meter), nil
	}
	_ = socket.Close() // err says more
	return nil, err
}

// acceptTLS makes a server's handshake, or tells a plain client to use TLS.
func acceptTLS(socket net.Conn, certificates TLS) (net.Conn, error) {
	if err := socket.SetDeadline(time.Now().Add(handshakeTimeout)); err != nil {
		return nil, err
	}
	first := bufio.NewReaderSize(socket, readAheadBytes)
	begun, err := first.Peek(1)
	if err != nil {
		return nil, cutShort(err)
	}
	if begun[0] != handshakeRecord {
		return nil, errors.Join(errors.New("it does not speak TLS"), refusePlain(socket, first))
	}
	begun, _ = first.Peek(first.Buffered()) // it has those
	conn := newTLSConn(socket, begun, certificates.config(), tls.Server)
	if _, err := conn.Write([]byte{welcome}); err != nil {
		return nil, err
	}
	return conn, socket.SetDeadline(time.Time{})
}

// refusePlain answers one call.
func refusePlain(socket net.Conn, in io.Reader) error {
	records := newRecordReader(in)
	if err := records.next(); err != nil {
		return err
	}
	prefix, err := records.extend(nil, prefixBytes)
	var call Request
	if err == nil {
		err = errors.Join(ParseCall(prefix, &call), records.skip())
	}
	if err != nil {
		return err
	}
	return (&recordWriter{out: socket}).write(AppendRefusal(make([]byte, markBytes), call.XID, Refusal{Code: NeedsTLS}), nil, nil)
}

// explainHandshake tells a client what to put right. It keeps only the text of
// err, whose errno must not be taken for a failure to connect.
func explainHandshake(err error) error {
	if unverified, ok := errors.AsType[*tls.CertificateVerificationError](err); ok {
		return fmt.Errorf("the server's certificate is refused: %s; %s", unverified.Err.Error(), remedyFor(unverified.Err))
	}
	alert, ok := errors.AsType[*net.OpError](err)
	switch {
	case !ok || alert.Op != "remote error":
		return fmt.Errorf("the TLS handshake failed: %s; check that the server listens on tls:// at this port, and has room for a connection", err.Error())
	case alert.Err.Error() == "tls: certificate required":
		return errors.New("the server demands a client certificate; give --tls-cert and --tls-key")
	}
	return fmt.Errorf("the server refused this client: %s; check that --tls-cert is current, is for clients, and is signed by the server's --tls-ca", alert.Err.Error())
}

func remedyFor(unverified error) string {
	if _, ok := errors.AsType[x509.HostnameError](unverified); ok {
		return "put a name in the URL that the certificate lists"
	}
	if _, ok := errors.AsType[x509.UnknownAuthorityError](unverified); ok {
		return "give --tls-ca the CA that signed it"
	}
	return "renew it, or check this host's clock"
}
