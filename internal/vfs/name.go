package vfs

import (
	"strings"
	"syscall"
)

// CheckName keeps a name to one component, so that it cannot leave its directory.
func CheckName(name string) error {
	switch {
	case name == "":
		return syscall.ENOENT
	case len(name) > MaxName:
		return syscall.ENAMETOOLONG
	case strings.ContainsAny(name, "/\x00"):
		return syscall.EINVAL
	}
	return nil
}

// IsDots reports whether name is "." or "..".
func IsDots(name string) bool { return name == "." || name == ".." }

// CheckLinkTarget returns why a symbolic link cannot point to target, or nil.
func CheckLinkTarget(target string) error {
	switch {
	case target == "":
		return syscall.ENOENT
	case len(target) > MaxLinkTarget:
		return syscall.ENAMETOOLONG
	case strings.Contains(target, "\x00"):
		return syscall.EINVAL
	}
	return nil
}
