package e2e

import (
	"bytes"
	"crypto/tls"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/crfs/crfs/client"
	"github.com/crfs/crfs/internal/cli/certs"
	"github.com/crfs/crfs/internal/cli/certs/throwaway"
	"github.com/crfs/crfs/internal/mount/nfsclient"
	"github.com/crfs/crfs/internal/rpc/link"
	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/internal/testenv/rig"
)

func newCA(t *testing.T) *throwaway.CA {
	ca, err := throwaway.NewCA(testenv.Dir(t))
	check(t, err)
	return ca
}

func issue(t *testing.T, ca *throwaway.CA, host string, life time.Duration) certs.Files {
	files, err := ca.Issue(host, life)
	check(t, err)
	return files
}

func issueLoopback(t *testing.T, ca *throwaway.CA) certs.Files {
	return issue(t, ca, "127.0.0.1", time.Hour)
}

func loopbackURLs(t *testing.T, schemes ...string) (urls []string) {
	for _, scheme := range schemes {
		urls = append(urls, fmt.Sprintf("%s://127.0.0.1:%d", scheme, rig.FreePort(t)))
	}
	return urls
}

func withTLS(files certs.Files, args ...string) []string {
	return append(throwaway.Flags(files), args...)
}

// recordTraffic captures all that goes to and from some loopback URLs, until stop is called.
func recordTraffic(t *testing.T, urls []string) (stop func() []byte) {
	marks, err := net.ListenPacket("udp", "127.0.0.1:0")
	check(t, err)
	t.Cleanup(func() { check(t, marks.Close()) })
	filter, file := fmt.Sprint("udp port ", marks.LocalAddr().(*net.UDPAddr).Port), filepath.Join(testenv.Dir(t), "capture")
	for _, url := range urls {
		filter += " or tcp port " + url[strings.LastIndex(url, ":")+1:]
	}
	dumpcap := rig.Launch{}.Start(t, testenv.Program(t, "dumpcap", "tshark"), "-q", "-i", "lo", "-B", "128", "-f", filter, "-w", file)
	await := func(mark string) (captured []byte) {
		rig.Eventually(t, "the capture holds "+mark, func() bool {
			_, err := marks.WriteTo([]byte(mark), marks.LocalAddr())
			check(t, err)
			captured, _ = os.ReadFile(file)
			return bytes.Contains(captured, []byte(mark))
		})
		return captured
	}
	await("the first mark")
	return func() []byte {
		captured := await("the last mark")
		if dumpcap.Stop(); !strings.Contains(dumpcap.Log(), "/0 (pcap:0/") {
			t.Fatalf("the capture is not whole: %s", dumpcap.Log())
		}
		return captured
	}
}

// The data servers offer a plain URL first, which nothing that came by TLS may take.
func TestACaptureOfATLSClusterHoldsNoBytesOrNames(t *testing.T) {
	testenv.Root(t)
	t.Parallel()
	const name, small, large = "a-secret-name", "bytes-on-the-name-server", "bytes-on-the-data-servers"
	for _, scheme := range []string{"tcp", "tls"} {
		t.Run(scheme, func(t *testing.T) {
			t.Parallel()
			ca, names, data := newCA(t), loopbackURLs(t, scheme, scheme), loopbackURLs(t, "tcp", scheme, "tcp", scheme)
			flags := func(args ...string) []string {
				if scheme == "tcp" {
					return args
				}
				return withTLS(issueLoopback(t, ca), args...)
			}
			cluster := rig.NewCluster(t)
			for i := range names {
				cluster.AddName(rig.ServerOptions{Size: "64M", Listen: names[i : i+1], Args: flags("--mirror", names[1-i])})
			}
			primary, _ := settled(t, pairServer{Server: cluster.Names[0]}, pairServer{Server: cluster.Names[1]})
			for i := range 2 {
				cluster.Add(rig.ServerOptions{Size: "64M", Listen: data[2*i : 2*i+2], Domain: fmt.Sprint(i), Args: flags()})
			}
			stop := recordTraffic(t, slices.Concat(names, data))

			server := flags("--server", strings.Join(names, ","))
			writer, reader, content := rig.Mount(t, server...), rig.Mount(t, server...), bytes.Repeat([]byte(large), 100_000)
			check(t, os.MkdirAll(writer.Path("job", name), 0o755))
			rig.Must(t, "crfs", "policy", "--copies", "2", "--lazy-copies", writer.Path("job"))
			check(t, os.WriteFile(writer.Path("job", name, "small"), []byte(small), 0o644))
			check(t, os.WriteFile(writer.Path("job", name, "large"), content, 0o644))
			rig.Must(t, "crfs", "commit", writer.Path("job", name))
			rig.Must(t, "crfs", "wait", "--protected", writer.Path("job", name))
			expectFile(t, reader.Path("job", name, "small"), []byte(small))
			expectFile(t, reader.Path("job", name, "large"), content)
			if found := rig.Must(t, "crfs", append([]string{"doctor"}, flags("--server", primary.URL(scheme))...)...); !strings.Contains(found, "reaches 2 of 2") {
				t.Errorf("crfs doctor says %s", found)
			}

			captured := stop()
			if len(captured) < 3*len(content) {
				t.Errorf("%d bytes cannot hold the write, its copy and the read", len(captured))
			}
			for _, secret := range []string{name, small, large} {
				if count := bytes.Count(captured, []byte(secret)); count > 0 != (scheme == "tcp") {
					t.Errorf("the capture holds %q %d times", secret, count)
				}
			}
		})
	}
}

func TestTLSRefusalsSayWhatIsWrong(t *testing.T) {
	t.Parallel()
	ca, otherCA := newCA(t), newCA(t)
	good, stranger := issueLoopback(t, ca), issueLoopback(t, otherCA)
	serve := func(files certs.Files, args ...string) *rig.Server {
		return rig.Serve(t, rig.ServerOptions{Lone: "it is about one listener", Size: "64M", Listen: loopbackURLs(t, "tls", "tcp"), Args: withTLS(files, args...)})
	}
	server, expired := serve(good, "--require-tls"), issue(t, ca, "127.0.0.1", -time.Hour)
	encrypted, plain := server.URL("tls"), server.URL("tcp")
	for what, c := range map[string]struct {
		url   string
		files certs.Files
		want  string
	}{
		"a wrong CA":               {encrypted, stranger, "give --tls-ca the CA that signed it"},
		"no CA":                    {encrypted, certs.Files{}, "give --tls-ca the CA that signed it"},
		"a wrong host name":        {serve(issue(t, ca, "elsewhere", time.Hour)).URL("tls"), good, "put a name in the URL that the certificate lists"},
		"an expired server":        {serve(expired).URL("tls"), good, "certificate has expired"},
		"an expired client":        {encrypted, expired, "the server refused this client: tls: expired certificate"},
		"a client of another CA":   {encrypted, certs.Files{Cert: stranger.Cert, Key: stranger.Key, CA: ca.File}, "the server refused this client: tls: unknown certificate authority"},
		"no client certificate":    {encrypted, certs.Files{CA: ca.File}, "demands a client certificate"},
		"plain at the TLS port":    {strings.Replace(encrypted, "tls", "tcp", 1), certs.Files{}, "the server demands TLS"},
		"plain at the export":      {plain, certs.Files{}, "demands TLS"},
		"TLS at the plain port":    {strings.Replace(plain, "tcp", "tls", 1), good, "check that the server listens on tls://"},
		"certificates but no TLS":  {plain, good, "nothing would be encrypted"},
		"a key of another":         {encrypted, certs.Files{Cert: good.Cert, Key: stranger.Key}, "does not match"},
		"a CA that is no CA's PEM": {encrypted, certs.Files{CA: good.Key}, "holds no certificate"},
	} {
		t.Run(what, func(t *testing.T) {
			expectRefusal(t, rig.Run(t, "crfs", append([]string{"mount"}, withTLS(c.files, "--server", c.url, rig.MountPoint(t))...)...), c.want)
		})
	}
	url, err := link.Parse(plain)
	check(t, err)
	if _, err := nfsclient.Dial(t.Context(), []link.URL{url}, link.Options{}); err == nil || !strings.Contains(err.Error(), "permission denied") {
		t.Errorf("a plain NFS client got %v", err)
	}
	if !strings.Contains(server.Log(), "refused a connection") {
		t.Errorf("the server logged %s", server.Log())
	}

	config, err := good.Load()
	check(t, err)
	api, err := client.Dial(t.Context(), []string{encrypted}, client.Options{TLS: func() *tls.Config { return config }})
	check(t, err)
	check(t, api.Close())
}

func TestTLSSettingsAreChecked(t *testing.T) {
	t.Parallel()
	files, store := issueLoopback(t, newCA(t)), filepath.Join(testenv.Dir(t), "store")
	for want, args := range map[string][]string{
		"needs --tls-cert":           {"--listen", "tls://127.0.0.1:1"},
		"go together":                {"--listen", "tls://127.0.0.1:1", "--tls-cert", files.Cert},
		"nothing would be encrypted": withTLS(files, "--listen", "tcp://127.0.0.1:1"),
		"give --listen a tls://":     {"--listen", "tcp://127.0.0.1:1", "--require-tls"},
		"give --mirror a tls://":     withTLS(files, "--listen", "tls://127.0.0.1:1", "--require-tls", "--mirror", "tcp://127.0.0.1:2"),
	} {
		expectRefusal(t, rig.Run(t, "crfsd", append([]string{"serve", "--dry-run", "--store", store}, args...)...), want)
	}
}

func TestAnExportThatDemandsTLSKeepsPlainDataServersOut(t *testing.T) {
	t.Parallel()
	files := issueLoopback(t, newCA(t))
	cluster := rig.ServeCluster(t, rig.ServerOptions{Size: "64M", Listen: loopbackURLs(t, "tcp", "tls"), Args: withTLS(files, "--require-tls")})
	join := func(scheme string, args ...string) *rig.Process {
		return rig.Launch{}.Start(t, "crfsd", append([]string{"serve", "--store", testenv.TmpfsDir(t) + "/store", "--size", "64M", "--cluster-key-file", cluster.KeyFile(),
			"--listen", loopbackURLs(t, "tcp")[0], "--join", cluster.Name().URL(scheme)}, args...)...)
	}
	expectRefusal(t, join("tls", withTLS(files)...).Wait(), "must listen on tls://")
	plain := join("tcp")
	rig.Eventually(t, "it is told to use TLS", func() bool { return strings.Contains(plain.Log(), "the server demands TLS") })
}

func TestAMountThatCameByTLSIsRelayedPastAPlainDataServer(t *testing.T) {
	t.Parallel()
	files := issueLoopback(t, newCA(t))
	cluster := rig.ServeCluster(t, rig.ServerOptions{Size: "64M", Listen: loopbackURLs(t, "tcp", "tls"), Args: withTLS(files)},
		rig.ServerOptions{Size: "64M", Listen: loopbackURLs(t, "tcp"), Args: withTLS(files)})
	server, data := withTLS(files, "--server", cluster.Name().URL("tls")), testenv.Bytes(1, 3<<20)
	check(t, os.WriteFile(rig.Mount(t, server...).Path("file"), data, 0o644))
	expectFile(t, rig.Mount(t, server...).Path("file"), data)
	if found := rig.Must(t, "crfs", append([]string{"doctor"}, server...)...); !strings.Contains(found, "no tls:// URL") {
		t.Errorf("crfs doctor says %s", found)
	}
}

func TestAServerWithATLSMirrorRefusesAPlainOne(t *testing.T) {
	t.Parallel()
	strict, lax := loopbackURLs(t, "tcp", "tls"), loopbackURLs(t, "tcp", "tls")
	files := issueLoopback(t, newCA(t))
	serve := func(listen []string, mirror string) pairServer {
		return pairServer{Server: rig.Serve(t, rig.ServerOptions{Lone: "it never serves", Size: "64M", Listen: listen, Args: withTLS(files, "--mirror", mirror)})}
	}
	serve(strict, lax[1])
	serve(lax, strict[0]).awaitLog(t, "the server demands TLS")
}

func TestCertificatesAreRenewedWithoutARestart(t *testing.T) {
	t.Parallel()
	dir := testenv.Dir(t)
	live := certs.Files{Cert: dir + "/cert", Key: dir + "/key", CA: dir + "/ca"}
	install := func(from certs.Files) {
		for source, target := range map[string]string{from.Cert: live.Cert, from.Key: live.Key, from.CA: live.CA} {
			text, err := os.ReadFile(source)
			check(t, err)
			check(t, os.WriteFile(target, text, 0o600))
		}
	}
	old, next := issueLoopback(t, newCA(t)), issueLoopback(t, newCA(t))
	install(old)
	server := rig.Serve(t, rig.ServerOptions{Lone: "it is about one listener", Size: "64M", Listen: loopbackURLs(t, "tls"), Args: withTLS(live)})
	mount := rig.Mount(t, withTLS(live, "--server", server.URL("tls"))...)
	admits := func(files certs.Files) bool {
		return rig.Run(t, "crfs", append([]string{"doctor"}, withTLS(files, "--server", server.URL("tls"))...)...).Code == 0
	}

	install(certs.Files{Cert: next.Cert, Key: old.Key, CA: next.CA})
	expectRefusal(t, rig.Run(t, "crfsd", "reload", "--store", server.Store), "does not match")
	if !admits(old) || admits(next) {
		t.Error("a reload that failed has changed the certificates")
	}
	install(next)
	if said := rig.Must(t, "crfsd", "reload", "--store", server.Store); admits(old) || !admits(next) || !strings.Contains(said, "tls_cert") {
		t.Errorf("the reload did not change the certificates, and said %q", said)
	}
	check(t, os.WriteFile(mount.Path("file"), []byte("by the old connection"), 0o644))
	server.Restart()
	check(t, os.WriteFile(mount.Path("file"), []byte("by one with the new certificates"), 0o644))
}
