package dataserver

import (
	"github.com/crfs/crfs/internal/rpc/crfsproto"
	"github.com/crfs/crfs/internal/rpc/xdr"
	"github.com/crfs/crfs/internal/vfs"
)

// gather is READ for many slices, each with a right of its own.
func (call *call) gather(slices *crfsproto.Gather) (xdr.Message, error) {
	return call.ReadStaged(slices.Length(), func(buffer []byte) (filled int, err error) {
		for _, slice := range *slices {
			call.right = slice.Right
			r := crfsproto.Range{ID: crfsproto.OpenID(slice.Right.ID), Offset: int64(slice.Right.Skip + slice.Skip), Length: slice.Length}
			file, err := call.FileToRead(&r)
			if err != nil {
				return 0, err
			}
			n, err := file.Read(buffer[filled:][:slice.Length], r.Offset)
			if err != nil {
				return 0, err
			}
			if filled += n; n < slice.Length {
				return 0, vfs.ErrNoObject
			}
		}
		return filled, nil
	})
}
