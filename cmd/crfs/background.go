package main

import (
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"

	systemd "github.com/coreos/go-systemd/v22/daemon"
	"golang.org/x/sys/unix"

	"github.com/crfs/crfs/internal/cli/cmdline"
)

// A mount goes to the background by running this program again. The child's
// standard error is a pipe that the parent relays, until the mount works; the
// child then writes a byte to its standard output and lets go of both.
const backgroundVariable = "_CRFS_BACKGROUND"

func inBackground() bool { return os.Getenv(backgroundVariable) != "" }

func startInBackground() error {
	self, err := os.Executable()
	if err != nil {
		return err
	}
	child := &exec.Cmd{
		Path:        self,
		Args:        os.Args,
		Env:         append(os.Environ(), backgroundVariable+"=1"),
		SysProcAttr: &syscall.SysProcAttr{Setsid: true},
	}
	ready, outErr := child.StdoutPipe()
	messages, errErr := child.StderrPipe()
	if err := errors.Join(outErr, errErr); err != nil {
		return err
	}
	if err := child.Start(); err != nil {
		return fmt.Errorf("start the mount's process: %w", err)
	}
	_, _ = io.Copy(os.Stderr, messages) // the mount matters more than its messages
	_, _ = io.Copy(io.Discard, messages)
	signal, err := io.ReadAll(ready)
	if len(signal) > 0 || err != nil {
		return err
	}
	if err := child.Wait(); child.ProcessState.ExitCode() <= 0 {
		return fmt.Errorf("the mount's process ended before the mount worked: %w", err)
	}
	return cmdline.Reported(cmdline.ExitCode(child.ProcessState.ExitCode()))
}

// announceReady tells whoever started this process that the mount works.
func announceReady(logPath string, logger *slog.Logger) error {
	if _, err := systemd.SdNotify(true, systemd.SdNotifyReady); err != nil {
		logger.Warn("cannot notify the service manager", "error", err)
	}
	log, err := openLog(logPath, logger)
	// The directory that the process started in must not stay busy.
	if err = errors.Join(err, os.Chdir("/")); err != nil || log == nil {
		return err
	}
	_, _ = os.Stdout.WriteString("\n") // a parent that is gone needs no answer
	return errors.Join(unix.Dup3(int(log.Fd()), 1, 0), unix.Dup3(int(log.Fd()), 2, 0), log.Close())
}

// openLog returns where a background process logs, or nil in the foreground.
func openLog(path string, logger *slog.Logger) (*os.File, error) {
	const flags = os.O_WRONLY | os.O_APPEND | os.O_CREATE
	switch {
	case !inBackground():
		return nil, nil
	case path != "":
		return os.OpenFile(path, flags, 0o600)
	}
	dir, err := "/var/log", error(nil)
	if os.Geteuid() != 0 {
		if dir, err = userDir("XDG_STATE_HOME", ".local/state"); err == nil {
			err = os.MkdirAll(dir, 0o700)
		}
	}
	var log *os.File
	if err == nil {
		log, err = os.OpenFile(filepath.Join(dir, "crfs.log"), flags, 0o600)
	}
	if err != nil {
		logger.Warn("this mount keeps no log; name a file with --log", "error", err)
		return os.OpenFile(os.DevNull, flags, 0)
	}
	return log, nil
}
