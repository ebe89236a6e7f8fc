package link

import (
	"errors"
	"fmt"
	"net"
	"net/url"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
)

// The schemes of a URL.
const (
	RDMA = "rdma"
	TCP  = "tcp"
	TLS  = "tls"
	SHM  = "shm"
)

var defaultPorts = map[string]int{RDMA: 20049, TCP: 2049, TLS: 20490}

// maxSocketPathBytes is the room in a sockaddr_un.
const maxSocketPathBytes = 107

// URL is one way to reach a server.
type URL struct {
	Scheme string
	Host   string // not on shm; empty, to a listener, is every address
	Port   int    // not on shm
	// DefaultPort is set if the text named no port, so that Port is a guess.
	DefaultPort bool
	Socket      string // only on shm: an absolute path
	// Export is the path after the port, or on shm the value of ?export=,
	// without slashes at either end. Empty means the server's default.
	Export    string
	MountPort int // ?mountport=, for a server that has MOUNT on another port
}

// ParseList parses URLs that are separated by commas.
func ParseList(text string) ([]URL, error) {
	var urls []URL
	for item := range strings.SplitSeq(text, ",") {
		u, err := Parse(strings.TrimSpace(item))
		if err != nil {
			return nil, err
		}
		urls = append(urls, u)
	}
	return urls, nil
}

// Parse parses rdma://host[:port][/export], tcp://host[:port][/export], either
// with ?mountport=N, tls://host[:port][/export], or shm:///path/to.sock with an
// optional ?export=NAME.
func Parse(text string) (URL, error) {
	u, err := parse(text)
	if err != nil {
		return URL{}, fmt.Errorf("bad URL %q: %w; write rdma://host:20049, tcp://host:2049, tls://host:20490 or shm:///path/to.sock", text, err)
	}
	return u, nil
}

func parse(text string) (u URL, err error) {
	scheme, rest, ok := strings.Cut(text, "://")
	if !ok {
		return u, errors.New("it has no scheme")
	}
	u.Scheme = strings.ToLower(scheme)
	rest, query, _ := strings.Cut(rest, "?")
	switch u.Scheme {
	case SHM:
		err = u.parseSocket(rest)
	case RDMA, TCP, TLS:
		err = u.parseAddress(rest)
	default:
		err = fmt.Errorf("the scheme %q is unknown", scheme)
	}
	if err == nil {
		err = u.parseQuery(query)
	}
	return u, err
}

// parseSocket takes the path as it is written, so that scripts need not escape.
func (u *URL) parseSocket(path string) error {
	u.Socket = filepath.Clean(path)
	if !filepath.IsAbs(path) || strings.HasSuffix(path, "/") || u.Socket == "/" {
		return errors.New("it needs the absolute path of a socket")
	}
	if len(u.Socket) > maxSocketPathBytes {
		return fmt.Errorf("the path of a socket holds at most %d bytes", maxSocketPathBytes)
	}
	return nil
}

func (u *URL) parseAddress(rest string) error {
	authority, export, _ := strings.Cut(rest, "/")
	u.Export = strings.Trim(export, "/")
	if authority == "" {
		return errors.New("it has no host")
	}
	if u.DefaultPort = !strings.Contains(authority, ":") || strings.HasSuffix(authority, "]"); u.DefaultPort {
		authority += ":" + strconv.Itoa(defaultPorts[u.Scheme])
	}
	host, port, err := net.SplitHostPort(authority)
	if err != nil || strings.ContainsAny(host, "@ ") {
		return errors.New("its host is malformed (an IPv6 address goes in brackets)")
	}
	u.Host = host
	u.Port, err = parsePort(port)
	return err
}

func parsePort(text string) (int, error) {
	port, err := strconv.ParseUint(text, 10, 16)
	if err != nil {
		return 0, fmt.Errorf("the port %q is not a number up to 65535", text)
	}
	return int(port), nil
}

func (u *URL) parseQuery(query string) error {
	options, err := url.ParseQuery(query)
	if err != nil {
		return err
	}
	for name, values := range options {
		switch {
		case len(values) > 1:
			return fmt.Errorf("the option %q is given twice", name)
		case name == "export" && u.Scheme == SHM:
			u.Export = strings.Trim(values[0], "/")
		case name == "mountport" && !u.Private():
			if u.MountPort, err = parsePort(values[0]); err != nil {
				return err
			}
		default:
			return fmt.Errorf("%s has no option %q", u.Scheme, name)
		}
	}
	return nil
}

// Private reports whether no one on the network can read a connection to u.
func (u URL) Private() bool { return u.Scheme == TLS || u.Scheme == SHM }

// Stream reports whether u is on TCP, encrypted or not, and so has no RDMA.
func (u URL) Stream() bool { return u.Scheme == TCP || u.Scheme == TLS }

// AnyTLS reports whether one of urls is a tls:// one.
func AnyTLS(urls []URL) bool {
	return slices.ContainsFunc(urls, func(u URL) bool { return u.Scheme == TLS })
}

// OnlyPrivate returns those of some URLs that are [URL.Private].
func OnlyPrivate(texts []string) []string {
	return slices.DeleteFunc(slices.Clone(texts), func(text string) bool {
		u, err := Parse(strings.TrimSpace(text))
		return err != nil || !u.Private()
	})
}

// Address returns the host and port, or the socket's path.
func (u URL) Address() string {
	if u.Scheme == SHM {
		return u.Socket
	}
	return net.JoinHostPort(u.Host, strconv.Itoa(u.Port))
}

func (u URL) String() string {
	text := u.Scheme + "://" + u.Address()
	switch {
	case u.Export != "" && u.Scheme == SHM:
		text += "?export=" + url.QueryEscape(u.Export)
	case u.Export != "":
		text += "/" + u.Export
	}
	if u.MountPort != 0 {
		text += "?mountport=" + strconv.Itoa(u.MountPort)
	}
	return text
}
