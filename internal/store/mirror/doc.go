// Package mirror keeps a second, byte-identical copy of a medium on another
// server. It knows nothing of what the bytes mean.
//
// Each server has a [Copy]. On the primary, [Copy.Lead] wraps the medium in a
// [Primary], which forwards every write and whose Fence returns only once both
// copies are durable. On the mirror the Copy is passive: it stores what its
// primary sends. So the mirror is at every moment a state that a crash of the
// primary could have left, and promoting it is just opening the store.
//
// # Status
//
// A mirror is current if it holds all that was acknowledged, and stale if not.
// Each copy records its belief in a [Label]. The records change in an order
// that errs on the safe side:
//
//	to current   fences begin to wait for the mirror; then the primary's label,
//	             the mirror's label, and the arbiter
//	to stale     the arbiter, then the primary's label; then fences stop waiting
//
// # Getting back in step
//
// A stale mirror catches up. While new writes are forwarded, the store first
// repairs its own damage from the mirror. Then all that is in use is compared
// by checksum, and copied where it differs.
//
// A current mirror that was briefly away lacks only writes that no fence has
// covered, and those are sent again. After a restart of the primary they are
// not known, but they matter only in the store's roots, its superblocks and
// journal: anything else was fenced on both copies before a root pointed to it.
// So the roots are compared before the first write, and those with more records
// win. Any mixture of the two copies is a state that a crash could have left, so
// the mirror stays current throughout.
//
// # Formats
//
// A copy is no use to a server that cannot open it. So a primary takes no mirror
// that is too old for the store's format, and lets the format rise only while a
// mirror that is new enough is current.
//
// # Trust
//
// A mirror believes a connection only after dialling its own peer's address
// and hearing that the connection's one-time token is theirs. The connection
// must also name the pair, and an epoch no older than the label's.
package mirror
