// Package preload finds libcrfs.so, and has programs load it.
package preload

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// Variable is the dynamic linker's list of libraries to load first.
const Variable = "LD_PRELOAD"

const (
	name       = "libcrfs.so"
	separators = " :" // of the list, which has no way to quote them
)

// Find returns the library that was built or installed with this program.
func Find() (string, error) {
	program, err := os.Executable()
	if err != nil {
		return "", err
	}
	dir := filepath.Dir(program)
	places := []string{filepath.Join(dir, name), filepath.Join(dir, "../lib/crfs", name)}
	for _, path := range places {
		if _, err := os.Stat(path); errors.Is(err, os.ErrNotExist) {
			continue
		} else if err != nil {
			return "", err
		}
		if strings.ContainsAny(path, separators+"$") {
			return "", fmt.Errorf("%s cannot name %q; install crfs where the path has no space, colon or dollar sign", Variable, path)
		}
		return path, nil
	}
	return "", fmt.Errorf("neither %s nor %s exists; install the package, or run 'make build'", places[0], places[1])
}

// Add puts the library last in a list, since sanitizers insist on being first.
func Add(list, library string) string {
	libraries := strings.FieldsFunc(list, func(r rune) bool { return strings.ContainsRune(separators, r) })
	if slices.ContainsFunc(libraries, func(path string) bool { return filepath.Base(path) == name }) {
		return list
	}
	return strings.Join(append(libraries, library), ":")
}
