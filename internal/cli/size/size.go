// Package size reads and prints byte counts as people spell them.
package size

import (
	"fmt"
	"math/big"
	"regexp"
	"strconv"
	"strings"
)

// Bytes is a count of bytes that can be a flag or a configuration value.
type Bytes int64

const prefixes = "kmgtp"

var spelling = regexp.MustCompile(`^(\d+(?:\.\d+)?) ?(?:([` + prefixes + `])i?)?b?$`)

// Parse reads a size such as 4096, 16G, 16GiB, 16gb or 1.5T. Every unit is a
// power of 1024, since memory and devices are sized that way.
func Parse(text string) (Bytes, error) {
	parts := spelling.FindStringSubmatch(strings.ToLower(strings.TrimSpace(text)))
	if parts == nil || parts[2] == "" && strings.Contains(parts[1], ".") {
		return 0, fmt.Errorf("%q is not a size; write one like 512M, 16G or 1.5T", text)
	}
	number, _ := new(big.Rat).SetString(parts[1]) // the pattern admits only numbers
	bytes := number.Num()
	if parts[2] != "" {
		bytes.Lsh(bytes, 10*uint(strings.Index(prefixes, parts[2])+1))
	}
	if bytes.Quo(bytes, number.Denom()); !bytes.IsInt64() {
		return 0, fmt.Errorf("%q is too large a size", text)
	}
	return Bytes(bytes.Int64()), nil
}

// Set implements flag.Value.
func (b *Bytes) Set(text string) (err error) {
	*b, err = Parse(text)
	return err
}

// UnmarshalText implements encoding.TextUnmarshaler.
func (b *Bytes) UnmarshalText(text []byte) error { return b.Set(string(text)) }

// String prints the size to one decimal, in a form that Parse reads.
func (b Bytes) String() string {
	value, unit := float64(b), "B"
	for _, prefix := range strings.ToUpper(prefixes) {
		if value < 1024 {
			break
		}
		value, unit = value/1024, string(prefix)+"iB"
	}
	return strings.TrimSuffix(strconv.FormatFloat(value, 'f', 1, 64), ".0") + " " + unit
}
