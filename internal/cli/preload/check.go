package preload

import (
	"bytes"
	"context"
	"debug/elf"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"time"

	"github.com/crfs/crfs/internal/mount/ring"
)

// Check reports why a library would not load, or would get no ring from a mount
// that this program makes.
func Check(library string) error {
	if err := tryToLoad(library); err != nil {
		return fmt.Errorf("%s does not load: %w", library, err)
	}
	protocol, err := protocolOf(library)
	if err != nil {
		return fmt.Errorf("read the protocol of %s: %w", library, err)
	}
	if protocol != ring.Protocol {
		return fmt.Errorf("%s speaks protocol %d, and this program %d", library, protocol, ring.Protocol)
	}
	return nil
}

// tryToLoad looks at a program's memory, since the linker goes on without a
// library that it cannot load.
func tryToLoad(library string) error {
	mapped, err := filepath.EvalSymlinks(library)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(context.Background(), 15*time.Second)
	defer cancel()
	var complaint bytes.Buffer
	cat := exec.CommandContext(ctx, "cat", "/proc/self/maps")
	cat.Env, cat.Stderr = append(os.Environ(), Variable+"="+library), &complaint
	maps, err := cat.Output()
	if err == nil && !bytes.Contains(maps, []byte(mapped)) {
		err = errors.New("cat ran without it")
	}
	if err != nil && complaint.Len() > 0 {
		return fmt.Errorf("%w: %s", err, bytes.TrimSpace(complaint.Bytes()))
	}
	return err
}

func protocolOf(library string) (protocol uint32, err error) {
	file, err := elf.Open(library)
	if err != nil {
		return 0, err
	}
	defer func() { err = errors.Join(err, file.Close()) }()
	symbols, err := file.DynamicSymbols()
	if err != nil {
		return 0, err
	}
	for _, symbol := range symbols {
		if symbol.Name == "crfs_protocol" && int(symbol.Section) < len(file.Sections) {
			section := file.Sections[symbol.Section]
			data, err := section.Data()
			if at := symbol.Value - section.Addr; err == nil && at < uint64(len(data)) && len(data[at:]) >= 4 {
				return file.ByteOrder.Uint32(data[at:]), nil
			}
			return 0, errors.Join(errors.New("its symbol leads nowhere"), err)
		}
	}
	return 0, errors.New("it names none")
}
