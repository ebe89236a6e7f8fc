// Package release says which release of crfs a program was built from.
package release

import "runtime/debug"

const module = "github.com/crfs/crfs"

// name is set by the linker when the Makefile builds.
var name string

// Name returns the release, in a program that only imports crfs too.
func Name() string {
	info, ok := debug.ReadBuildInfo()
	if name != "" || !ok {
		return name
	}
	for _, dependency := range info.Deps {
		if dependency.Path == module {
			return dependency.Version
		}
	}
	return info.Main.Version
}
