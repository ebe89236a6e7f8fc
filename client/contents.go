package client

import (
	"bytes"
	"cmp"
	"io/fs"
	"os"
)

// maxSizeHintBytes bounds what ReadFile allocates on a server's word alone.
const maxSizeHintBytes = 1 << 30

// ReadFile returns the contents of a file.
func (c *Client) ReadFile(name string) ([]byte, error) {
	file, err := c.Open(name)
	if err != nil {
		return nil, err
	}
	var contents bytes.Buffer
	info, err := file.Stat()
	if err == nil {
		contents.Grow(int(min(max(info.Size(), 0), maxSizeHintBytes)) + bytes.MinRead)
		_, err = contents.ReadFrom(file)
	}
	return contents.Bytes(), cmp.Or(err, file.Close())
}

// WriteFile makes or empties a file and writes data, which is durable when it
// returns nil. A failure can leave part of the data: to replace a file
// atomically, write another and rename it.
func (c *Client) WriteFile(name string, data []byte, perm fs.FileMode) error {
	file, err := c.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_TRUNC, perm)
	if err != nil {
		return err
	}
	_, err = file.Write(data)
	return cmp.Or(err, file.Close())
}
