//go:build guest

package verbs

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/crfs/crfs/internal/rpc/fabric"
	"github.com/crfs/crfs/internal/rpc/fabric/fabrictest"
	"github.com/crfs/crfs/internal/sys/offheap"
	"github.com/crfs/crfs/internal/testenv"
)

var must, mustBe = fabrictest.Must, fabrictest.MustBe

func subject(options Options, except ...string) fabrictest.Subject {
	return fabrictest.Subject{
		New:     func() fabric.Fabric { return New(options) },
		Address: func(testing.TB) string { return os.Getenv("RDMA_ADDR") + ":0" },
		Except:  except,
	}
}

func connect(t *testing.T, options Options) (dialler, acceptor fabrictest.End) {
	return subject(options).Listen(t, fabrictest.Roomy).Connect(fabrictest.Roomy)
}

func shell(t *testing.T, command string) string {
	t.Helper()
	output, err := exec.Command("sh", "-ec", command).CombinedOutput()
	if err != nil {
		t.Fatalf("%s: %v\n%s", command, err, output)
	}
	return string(output)
}

// runContract also asks the kernel whether anything is left.
func runContract(t *testing.T, s fabrictest.Subject) {
	const census = "rdma resource show rxe0 | grep -oE '(pd|cq|qp|cm_id|mr|srq) [0-9]+'"
	before := shell(t, census)
	fabrictest.Run(t, s)
	if after := shell(t, census); after != before {
		t.Errorf("the device had %q, and is left with %q", before, after)
	}
}

func TestGuestContract(t *testing.T)       { runContract(t, subject(Options{})) }
func TestGuestNativeContract(t *testing.T) { runContract(t, subject(Options{})) }

func TestGuestContractWithoutWindows(t *testing.T) {
	runContract(t, subject(Options{NoWindows: true}, "SharedReceives"))
}

// This is the path that hardware takes. Soft-RoCE takes it only here, since it
// checks accesses against the region, and only deregistering waits for a packet.
func TestGuestContractWithWindowsOverCachedRegions(t *testing.T) {
	runContract(t, subject(Options{trustWindows: true},
		"Violation/WritePastEnd", "Violation/ReadPastEnd", "Violation/WriteBeforeStart", "RevokeInFlight"))
}

// If this fails, Soft-RoCE has been mended, and can be treated like hardware.
func TestGuestSoftRoCEIgnoresTheBoundsOfAWindow(t *testing.T) {
	dialler, acceptor := connect(t, Options{trustWindows: true})
	remote := acceptor.Open(fabrictest.Part(acceptor.Registered(make([]byte, 2)), 0, 1), fabric.RemoteRead)
	must(t, dialler.Read(t.Context(), dialler.Registered(make([]byte, 1)), remote.Slice(1, 1)))
}

func TestGuestWindowsNeedNoRegistration(t *testing.T) {
	n := subject(Options{trustWindows: true}).Listen(t, fabrictest.Roomy)
	dialler, acceptor := n.Connect(fabrictest.Roomy)
	source, target := acceptor.Registered(testenv.Bytes(1, 300)), dialler.Registered(make([]byte, 300))
	before := n.Fabric.Stats().Registrations
	for i := range 300 { // more than a window has keys
		remote := acceptor.Open(fabrictest.Part(source, i, 1), fabric.RemoteRead)
		must(t, dialler.Read(t.Context(), fabrictest.Part(target, i, 1), remote))
		acceptor.Revoke(remote.Key)
	}
	if made := n.Fabric.Stats().Registrations - before; made != 0 || !bytes.Equal(source.Bytes, target.Bytes) {
		t.Errorf("%d registrations, or the wrong bytes", made)
	}
}

func TestGuestDevices(t *testing.T) {
	devices, err := Devices()
	must(t, err)
	if want := (Device{Name: "rxe0", Software: true, Windows: true, Flush: true}); len(devices) != 1 || devices[0] != want {
		t.Errorf("found %+v, want %+v", devices, want)
	}
}

func TestGuestFlushFollowsTheSystemLibrary(t *testing.T) {
	dialler, acceptor := connect(t, Options{})
	release := strings.TrimSpace(shell(t, "dpkg-query -Wf '${Version}' ibverbs-providers | cut -d. -f1"))
	if want := release >= "45"; dialler.NativeFlush() != want || acceptor.NativeFlush() != want {
		t.Errorf("native FLUSH is %v with rdma-core %s", dialler.NativeFlush(), release)
	}
}

func mapFile(t *testing.T, path string, offset int64, sizeBytes int) []byte {
	file, err := os.OpenFile(path, os.O_RDWR, 0)
	must(t, err)
	memory, err := unix.Mmap(int(file.Fd()), offset, sizeBytes, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	must(t, errors.Join(err, file.Close()))
	mapping := offheap.Adopt(memory)
	t.Cleanup(func() { must(t, errors.Join(mapping.Close(), unix.Munmap(memory))) })
	return memory
}

func TestGuestNativeFlushToPersistence(t *testing.T) {
	const rights = fabric.RemoteWrite | fabric.RemotePersist
	for name, options := range map[string]Options{"Default": {}, "NoWindows": {NoWindows: true}, "Hardware": {trustWindows: true}} {
		t.Run(name, func(t *testing.T) {
			pmem := mapFile(t, "/dev/dax0.0", 1<<30, 2<<20)
			saved := bytes.Clone(pmem)
			defer copy(pmem, saved)
			dialler, acceptor := connect(t, options)
			if !dialler.NativeFlush() || !acceptor.NativeFlush() {
				t.Fatal("no native FLUSH, although the library is new enough")
			}
			_, err := acceptor.Grant(acceptor.Registered(make([]byte, 4096)), rights, nil)
			mustBe(t, err, fabric.ErrUnregistrable) // DRAM

			data := testenv.Bytes(1, 100_000)
			lease, source := fabrictest.Part(acceptor.Register(pmem), 4160, len(data)), dialler.Registered(data)
			remote := acceptor.Open(lease, rights)
			for at := 0; at < len(data); at += 10_000 {
				must(t, dialler.Write(t.Context(), remote.Slice(at, 10_000), fabrictest.Part(source, at, 10_000)))
			}
			must(t, dialler.Flush(t.Context(), remote, fabric.Persistent))
			if !bytes.Equal(lease.Bytes, data) {
				t.Error("the flushed range holds the wrong bytes")
			}
			mustBe(t, dialler.Flush(t.Context(), remote.Slice(1, len(data)), fabric.Persistent), fabric.ErrAccess)
		})
	}
}

func TestGuestMemoryThatCannotBeRegistered(t *testing.T) {
	dialler, _ := connect(t, Options{})
	readOnly := fabrictest.Memory(t, 4096)
	must(t, unix.Mprotect(readOnly, unix.PROT_READ))
	for _, memory := range [][]byte{make([]byte, 4096), readOnly} {
		_, err := dialler.Domain().Register(t.Context(), memory)
		mustBe(t, err, fabric.ErrUnregistrable)
	}
	must(t, dialler.Err())
}

// Connections that die with messages unread must give their buffers back.
func TestGuestChurnLosesNoSharedReceive(t *testing.T) {
	n := subject(Options{}).Listen(t, fabric.Queue{MessageBytes: 4096, Receives: 8})
	steady, served := n.Connect(fabrictest.Roomy)
	for range 12 {
		dialler, acceptor := n.Connect(fabrictest.Roomy)
		for range 4 {
			dialler.Say(make([]byte, 4096))
		}
		must(t, errors.Join(acceptor.Close(), dialler.Close()))
	}
	for range n.Receives() {
		steady.Say([]byte("held"))
		served.Next()
	}
	if regions := n.Fabric.Stats().Regions; regions != 2 {
		t.Errorf("%d regions, want the buffers of the listener and of one dialler", regions)
	}
}

// The connection lives in a child, on a device of its own, because removing a
// Soft-RoCE device waits for every process that has opened it.
func TestGuestLossOfTheDevice(t *testing.T) {
	const address = "198.51.100.1"
	for name, loss := range map[string]struct {
		command string
		want    error
	}{
		"LinkDown": {"ip link set spare0 down", errPortDown},
		"Removal":  {"rdma link delete spare", errDeviceGone},
	} {
		t.Run(name, func(t *testing.T) {
			if os.Getenv("RDMA_ADDR") == address {
				dialler, acceptor := connect(t, Options{})
				acceptor.Open(acceptor.Registered(make([]byte, 8)), fabric.RemoteRead)
				fmt.Println("connected")
				mustBe(t, errors.Join(dialler.AwaitEnd(), acceptor.AwaitEnd()), loss.want)
				return
			}
			shell(t, "ip link add spare0 up type dummy; ip address add "+address+"/24 dev spare0; rdma link add spare type rxe netdev spare0")
			defer shell(t, "rdma link delete spare || true; ip link delete spare0")
			child := exec.Command(os.Args[0], "-test.run", t.Name(), "-test.timeout", "90s")
			child.Env, child.Stderr = append(os.Environ(), "RDMA_ADDR="+address), os.Stderr
			output, err := child.StdoutPipe()
			must(t, errors.Join(err, child.Start()))
			for lines := bufio.NewScanner(output); lines.Scan(); t.Log(lines.Text()) {
				if lines.Text() == "connected" {
					shell(t, loss.command)
				}
			}
			must(t, child.Wait())
		})
	}
}

func TestGuestProbeFindsASilentPeer(t *testing.T) {
	const interval = 20 * time.Millisecond
	n := subject(Options{probeInterval: interval}).Listen(t, fabrictest.Roomy)
	n.Fabric = New(Options{probeInterval: time.Hour})
	dialler, acceptor := n.Connect(fabrictest.Roomy)
	time.Sleep(5 * interval)
	acceptor.Say([]byte("probes are invisible"))
	dialler.Expect([]byte("probes are invisible"))

	dialler.Conn.(*conn).halt()
	mustBe(t, acceptor.AwaitEnd(), errNoAnswer)
}

// hangUpUnderWork tells end that its peer has hung up while an operation is
// under way, and returns once it has heard.
func hangUpUnderWork(t *testing.T, end fabrictest.End) {
	c := end.Conn.(*conn)
	_, err := c.takeWork(t.Context())
	must(t, err)
	c.endpoint.notify(event{kind: hungUp})
	testenv.Await(t, "the event is taken", func() bool { return len(c.endpoint.events) == 0 })
}

func TestGuestARefusalOutranksTheHangUpThatOvertookIt(t *testing.T) {
	dialler, acceptor := connect(t, Options{hangUpTimeout: time.Hour})
	source := dialler.Registered(make([]byte, 8))
	readOnly := acceptor.Open(acceptor.Registered(make([]byte, 8)), fabric.RemoteRead)
	hangUpUnderWork(t, dialler)
	mustBe(t, dialler.Write(t.Context(), readOnly, source), fabric.ErrAccess)
	mustBe(t, dialler.AwaitEnd(), fabric.ErrAccess)
}

func TestGuestAHangUpEndsWorkThatIsNeverAnswered(t *testing.T) {
	dialler, _ := connect(t, Options{hangUpTimeout: 20 * time.Millisecond})
	hangUpUnderWork(t, dialler)
	mustBe(t, dialler.AwaitEnd(), errDisconnected)
}

func TestGuestIdleEngineSleeps(t *testing.T) {
	n := subject(Options{}).Listen(t, fabrictest.Roomy)
	dialler, acceptor := n.Connect(fabrictest.Roomy)
	dialler.Say(nil)
	acceptor.Expect(nil)
	testenv.Await(t, "nothing wakes for a while", func() bool {
		var before, after unix.Rusage
		must(t, unix.Getrusage(unix.RUSAGE_SELF, &before))
		time.Sleep(300 * time.Millisecond)
		must(t, unix.Getrusage(unix.RUSAGE_SELF, &after))
		return after.Utime.Nano()+after.Stime.Nano()-before.Utime.Nano()-before.Stime.Nano() < int64(15*time.Millisecond)
	})
}
