package client

import "github.com/crfs/crfs/internal/vfs"

// GetXattr returns an extended attribute of a file, such as "user.step". One
// that is not set gives syscall.ENODATA. The four calls follow symbolic links.
func (c *Client) GetXattr(name, attr string) (value []byte, err error) {
	err = c.at(name, func(entry vfs.Entry) (err error) {
		value, err = c.engine.GetXattr(c.who, entry.Handle, attr)
		return err
	})
	return value, pathError("getxattr", name, err)
}

// SetXattr sets an extended attribute, durably. flags is 0, or the XATTR_CREATE
// or XATTR_REPLACE of setxattr(2).
func (c *Client) SetXattr(name, attr string, value []byte, flags int) error {
	return pathError("setxattr", name, c.at(name, func(entry vfs.Entry) error {
		return c.engine.SetXattr(c.who, entry.Handle, attr, value, flags)
	}))
}

// ListXattr returns the names of a file's extended attributes.
func (c *Client) ListXattr(name string) (attrs []string, err error) {
	err = c.at(name, func(entry vfs.Entry) (err error) {
		attrs, err = c.engine.ListXattr(c.who, entry.Handle)
		return err
	})
	return attrs, pathError("listxattr", name, err)
}

// RemoveXattr removes an extended attribute, durably.
func (c *Client) RemoveXattr(name, attr string) error {
	return pathError("removexattr", name, c.at(name, func(entry vfs.Entry) error {
		return c.engine.RemoveXattr(c.who, entry.Handle, attr)
	}))
}
