package doctor

import (
	"fmt"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

// kernelFeatures are the rows of the table in docs/deployment.md that a job can notice.
var kernelFeatures = []struct {
	major, minor int
	name         string
}{
	{4, 20, "FUSE requests above 128 KiB"},
	{6, 1, "O_TMPFILE"},
	{6, 2, "parallel writes to one file"},
	{6, 6, "shared mappings of files that are open for writing"},
	{6, 15, "word of a killed process that had only a mapping"},
	{6, 16, "write-back at munmap"},
}

func kernelRelease() string {
	var system unix.Utsname
	_ = unix.Uname(&system) // it fails only on a bad pointer
	return unix.ByteSliceToString(system.Release[:])
}

// kernel goes by the version, since only a mount could ask for most of these.
func kernel(release string) Finding {
	const remedy = `see "Kernels" in deployment.md; a vendor's kernel may have more than its version says`
	var major, minor int
	if _, err := fmt.Sscanf(release, "%d.%d", &major, &minor); err != nil {
		return Finding{"kernel", Warn, fmt.Sprintf("%q is not a version of Linux", release), remedy}
	}
	var lacks []string
	for _, f := range kernelFeatures {
		if slices.Compare([]int{major, minor}, []int{f.major, f.minor}) < 0 {
			lacks = append(lacks, fmt.Sprintf("%s (%d.%d)", f.name, f.major, f.minor))
		}
	}
	if lacks != nil {
		return Finding{"kernel", Warn, "Linux " + release + " lacks " + strings.Join(lacks, ", "), remedy}
	}
	return Finding{"kernel", OK, "Linux " + release + " has all that a mount uses", ""}
}
