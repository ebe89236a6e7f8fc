// Package rig runs the built programs for tests: servers, mounts and commands.
//
// Whatever it starts is stopped when the test ends, killed if the test binary
// dies, and killed after Limit, which frees anything that hangs on a mount.
// A failed test's log shows what the programs printed.
package rig

import (
	"bytes"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/crfs/crfs/internal/sys/chans"
	"github.com/crfs/crfs/internal/testenv"
)

// Limit is how long any process may live. Long soaks raise it.
var Limit = 5 * time.Minute

// patience bounds waits for things that take moments on an idle machine.
const patience = 2 * time.Minute

// Launch says how to start a program. Its zero value is as the test itself.
type Launch struct {
	Prefix []string            // a command that execs the rest, such as "ip netns exec a"
	Env    []string            // added to the environment
	User   *syscall.Credential // nil for the test's own
	Bin    string              // the directory of crfs and crfsd, if not this tree's
	Dir    string
	Stdin  string
}

// Nobody is an ordinary user.
var Nobody = &syscall.Credential{Uid: 65534, Gid: 65534}

// Process is a running program.
type Process struct {
	test   testing.TB
	cmd    *exec.Cmd
	stdout output
	stderr output
	ended  chan struct{}
}

// Result is how a program ended.
type Result struct {
	Stdout, Stderr string
	Code           int // -1 if it was killed
}

// Start starts a program in the background. The names crfs and crfsd mean the
// built ones.
func (l Launch) Start(t testing.TB, program string, args ...string) *Process {
	t.Helper()
	return l.start(newFamily(t), program, args...)
}

// family is the lives of one program. All end at the point in a test's cleanup
// where the first began, so that a restarted server still outlasts its mounts,
// and a mount the files that are open on it.
type family struct {
	t     testing.TB
	lives []*Process
}

func newFamily(t testing.TB) *family {
	f := &family{t: t}
	t.Cleanup(f.end)
	return f
}

func (f *family) end() {
	for i, p := range f.lives {
		p.Kill()
		log := p.Log()
		p.stdout.close()
		p.stderr.close()
		crashed := strings.Contains(log, "WARNING: DATA RACE") || strings.Contains(log, "panic: ")
		if crashed {
			f.t.Errorf("%s panicked or raced", p)
		}
		if log != "" && (crashed || f.t.Failed() && i >= len(f.lives)-5) {
			f.t.Logf("%s printed:\n%s", p, log[max(0, len(log)-64<<10):])
		}
	}
}

func (l Launch) start(f *family, program string, args ...string) *Process {
	t := f.t
	t.Helper()
	if program == "crfs" || program == "crfsd" {
		if l.Bin == "" {
			program = Binary(t, program)
		} else {
			program = filepath.Join(l.Bin, program)
		}
	}
	line := slices.Concat(l.Prefix, []string{program}, args)
	p := &Process{test: t, cmd: exec.Command(line[0], line[1:]...), ended: make(chan struct{})}
	p.cmd.Env, p.cmd.Dir = append(os.Environ(), l.Env...), l.Dir
	var stdout, stderr *os.File
	p.stdout, stdout = newOutput(t)
	p.stderr, stderr = newOutput(t)
	defer func() { _, _ = stdout.Close(), stderr.Close() }() // the program has its own
	p.cmd.Stdin, p.cmd.Stdout, p.cmd.Stderr = strings.NewReader(l.Stdin), stdout, stderr
	p.cmd.SysProcAttr = &syscall.SysProcAttr{Credential: l.User, Pdeathsig: syscall.SIGKILL, Setpgid: true}

	started := make(chan error)
	go func() {
		runtime.LockOSThread() // Pdeathsig follows the thread, so it must outlive the child
		defer runtime.UnlockOSThread()
		err := p.cmd.Start()
		if started <- err; err != nil {
			return
		}
		watchdog := time.AfterFunc(Limit, func() {
			t.Errorf("%s still ran after %v", p, Limit)
			p.Signal(syscall.SIGQUIT) // a Go program prints its stacks
			time.AfterFunc(2*time.Second, func() { p.Signal(syscall.SIGKILL) })
		})
		_ = p.cmd.Wait() // the result is in ProcessState
		watchdog.Stop()
		close(p.ended)
	}()
	if err := <-started; err != nil {
		t.Fatal(err)
	}
	f.lives = append(f.lives, p)
	return p
}

// Run runs a program to its end.
func (l Launch) Run(t testing.TB, program string, args ...string) Result {
	t.Helper()
	return l.Start(t, program, args...).Wait()
}

// Must runs a program that has to succeed, and returns its standard output.
func (l Launch) Must(t testing.TB, program string, args ...string) string {
	t.Helper()
	result := l.Run(t, program, args...)
	if result.Code != 0 {
		t.Fatalf("%s %q exited with %d: %s", program, args, result.Code, result.Stderr)
	}
	return result.Stdout
}

// Run is Launch.Run as the test's own user.
func Run(t testing.TB, program string, args ...string) Result {
	t.Helper()
	return Launch{}.Run(t, program, args...)
}

// Must is Launch.Must as the test's own user.
func Must(t testing.TB, program string, args ...string) string {
	t.Helper()
	return Launch{}.Must(t, program, args...)
}

// startReady starts a program and waits until it notifies readiness, as it
// would notify systemd.
func (l Launch) startReady(f *family, program string, args ...string) *Process {
	t := f.t
	t.Helper()
	path := filepath.Join(testenv.Dir(t), "notify")
	socket, err := net.ListenUnixgram("unixgram", &net.UnixAddr{Name: path})
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = socket.Close() }()
	if err := errors.Join(os.Chmod(path, 0o666), socket.SetReadDeadline(time.Now().Add(patience))); err != nil {
		t.Fatal(err)
	}
	l.Env = append(slices.Clip(l.Env), "NOTIFY_SOCKET="+path)
	p := l.start(f, program, args...)
	go func() { <-p.ended; _ = socket.Close() }()
	for message := make([]byte, 4096); !bytes.Contains(message, []byte("READY=1")); {
		if _, err := socket.Read(message); err != nil {
			t.Fatalf("%s never became ready", p)
		}
	}
	return p
}

func (p *Process) String() string {
	return fmt.Sprintf("%q", append([]string{filepath.Base(p.cmd.Path)}, p.cmd.Args[1:]...))
}

// PID returns the process id.
func (p *Process) PID() int { return p.cmd.Process.Pid }

// Log returns what the program has printed so far.
func (p *Process) Log() string { return p.stdout.String() + p.stderr.String() }

// Stdout is Log without the standard error.
func (p *Process) Stdout() string { return p.stdout.String() }

// Running reports whether the program has yet to end.
func (p *Process) Running() bool { return !chans.Closed(p.ended) }

// Signal signals the program and its children, unless it has ended.
func (p *Process) Signal(signal syscall.Signal) {
	if p.Running() {
		_ = syscall.Kill(-p.PID(), signal) // it may end meanwhile
	}
}

// Pause sends SIGSTOP, and waits until every thread has obeyed it.
func (p *Process) Pause() {
	p.test.Helper()
	p.Signal(syscall.SIGSTOP)
	Eventually(p.test, fmt.Sprint(p, " is stopped"), func() bool {
		var info unix.Siginfo
		return unix.Waitid(unix.P_PID, p.PID(), &info, unix.WSTOPPED|unix.WNOHANG|unix.WNOWAIT, nil) == nil && info.Signo != 0
	})
}

// Kill ends the program and its children with SIGKILL. It waits for those too,
// since a child finishes the call on a mount that it is in.
func (p *Process) Kill() {
	if !p.Running() {
		return
	}
	p.Signal(syscall.SIGKILL)
	for deadline := time.Now().Add(patience); p.Running() || !p.stderr.abandoned(); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			p.test.Errorf("%s outlived SIGKILL", p)
			return
		}
	}
}

// Stop ends the program with SIGTERM, and requires a clean exit.
func (p *Process) Stop() {
	p.test.Helper()
	p.Signal(syscall.SIGCONT)
	p.Signal(syscall.SIGTERM)
	if code := p.Wait().Code; code != 0 {
		p.test.Errorf("%s exited with %d on SIGTERM", p, code)
	}
}

// Wait waits for the program to end.
func (p *Process) Wait() Result {
	<-p.ended
	return Result{Stdout: p.stdout.String(), Stderr: p.stderr.String(), Code: p.cmd.ProcessState.ExitCode()}
}

// Eventually waits until holds returns true.
func Eventually(t testing.TB, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(patience); !holds(); time.Sleep(20 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("waited %v for this in vain: %s", patience, what)
		}
	}
}
