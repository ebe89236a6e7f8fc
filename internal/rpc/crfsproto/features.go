package crfsproto

import "github.com/crfs/crfs/internal/rpc/xdr"

// Features is a set of additions to the protocol. In ATTACH the client offers
// those that it knows, and the server answers with those that it knows too.
// Neither end uses any other on that connection.
type Features uint64

// The features. A bit is never given another meaning.
const (
	// WriteTimes lets a Write say when the application made it.
	WriteTimes Features = 1 << iota
	// KilledWriters lets a Close have the outcome vfs.Killed.
	KilledWriters
	// StatusProblem adds Problem to Status.
	StatusProblem
	// PlusListings lets a ReadDir ask for handles and attributes.
	PlusListings
	// Objects lets a client move data to and from data servers. Only a name server agrees to it.
	Objects
	// ACLs says that the server enforces POSIX ACLs, and lets an Attr say that a file has one.
	ACLs

	// KnownFeatures is all that this version has.
	KnownFeatures = WriteTimes | KilledWriters | StatusProblem | PlusListings | Objects | ACLs
)

// Has reports whether the set holds a feature.
func (f Features) Has(feature Features) bool { return f&feature != 0 }

// hasNextField reports whether a message has its next field, which an older peer
// neither sends nor reads. Every release ignores what follows the fields it knows.
func hasNextField(c *xdr.Codec) bool { return !c.Decoding() || len(c.Bytes()) > 0 }

func (f *Features) code(c *xdr.Codec) {
	if hasNextField(c) {
		xdr.Hyper(c, f)
	}
}
