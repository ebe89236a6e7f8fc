package daemon

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/pelletier/go-toml/v2"
)

var byteOrderMark = []byte("\uFEFF")

// Load reads a configuration file. Relative paths in it start at its directory.
func Load(path string) (Config, error) {
	text, err := os.ReadFile(path)
	if err != nil {
		return Config{}, fmt.Errorf("read the configuration: %w", err)
	}
	if bytes.IndexByte(text, 0) >= 0 {
		return Config{}, fmt.Errorf("%s is not UTF-8 text; if it is UTF-16, save it again as UTF-8", path)
	}
	var config Config
	err = toml.NewDecoder(bytes.NewReader(bytes.TrimPrefix(text, byteOrderMark))).DisallowUnknownFields().Decode(&config)
	if unknown, ok := errors.AsType[*toml.StrictMissingError](err); ok {
		line, _ := unknown.Errors[0].Position()
		return Config{}, fmt.Errorf("%s, line %d: there is no key %q; check its spelling, and which table it is under",
			path, line, strings.Join(unknown.Errors[0].Key(), "."))
	}
	if malformed, ok := errors.AsType[*toml.DecodeError](err); ok {
		line, _ := malformed.Position()
		return Config{}, fmt.Errorf("%s, line %d: %s", path, line, strings.TrimPrefix(malformed.Error(), "toml: "))
	}
	if err != nil {
		return Config{}, fmt.Errorf("%s: %w", path, err)
	}
	for _, named := range config.paths() {
		if *named != "" && !filepath.IsAbs(*named) && !strings.Contains(*named, "://") {
			*named = filepath.Join(filepath.Dir(path), *named)
		}
	}
	return config, nil
}

// paths returns the settings that name a file.
func (c *Config) paths() []*string {
	paths := []*string{&c.Store, &c.Drain.Location, &c.ClusterKeyFile}
	for i := range c.Exports {
		paths = append(paths, &c.Exports[i].KeyFile)
	}
	return paths
}
