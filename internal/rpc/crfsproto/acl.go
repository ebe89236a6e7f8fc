package crfsproto

import "github.com/crfs/crfs/internal/rpc/xdr"

// modeHasACL is a bit of the mode, since an Attr has no end at which to grow.
const modeHasACL = 1 << 16

func (a *Attr) codeMode(c *xdr.Codec) {
	mode := a.Mode
	if a.HasACL {
		mode |= modeHasACL
	}
	if c.Uint32(&mode); c.Decoding() {
		a.Mode, a.HasACL = mode&^modeHasACL, mode&modeHasACL != 0
	}
}

// HideACLs makes results fit for a client without the feature ACLs.
func HideACLs(results xdr.Message) {
	switch r := results.(type) {
	case *Attr:
		r.HasACL = false
	case *Entry:
		r.Attr.HasACL = false
	case *Opened:
		r.Attr.HasACL = false
	case *Published:
		HideACLs(r.Outcome)
	case *DirPage:
		for i := range r.Found {
			r.Found[i].Attr.HasACL = false
		}
	}
}
