//go:build !cgo

package verbs

import (
	"context"

	"github.com/crfs/crfs/internal/rpc/fabric"
)

// Built says whether this program can use RDMA devices.
const Built = false

// Devices lists the RDMA devices that this process can open.
func Devices() ([]Device, error) { return nil, errNotBuilt }

// Dial implements [fabric.Fabric].
func (*Fabric) Dial(context.Context, string, []byte, fabric.Queue) (fabric.Conn, error) {
	return nil, errNotBuilt
}

// Listen implements [fabric.Fabric].
func (*Fabric) Listen(string, fabric.Queue) (fabric.Listener, error) { return nil, errNotBuilt }
