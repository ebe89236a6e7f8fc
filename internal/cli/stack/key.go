package stack

import (
	"bytes"
	"fmt"
	"os"

	"github.com/crfs/crfs/server"
)

// ReadKey returns the shared key in a file, or nil if path is empty. White
// space around the key does not count, since editors add it.
func ReadKey(path string) ([]byte, error) {
	if path == "" {
		return nil, nil
	}
	info, err := os.Stat(path)
	switch {
	case err != nil:
		return nil, fmt.Errorf("read the key: %w; 'crfsd keygen' makes one", err)
	case !info.Mode().IsRegular():
		return nil, fmt.Errorf("the key %s is not a file; 'crfsd keygen' makes one", path)
	case info.Mode()&0o007 != 0:
		return nil, fmt.Errorf("the key %s is open to every user; run chmod 600 on it", path)
	}
	text, err := os.ReadFile(path)
	if err != nil {
		return nil, fmt.Errorf("read the key: %w", err)
	}
	key := bytes.TrimSpace(bytes.TrimPrefix(text, []byte("\uFEFF")))
	if len(key) < server.MinKeyBytes {
		return nil, fmt.Errorf("the key %s has fewer than %d bytes; 'crfsd keygen' makes a strong one", path, server.MinKeyBytes)
	}
	return key, nil
}
