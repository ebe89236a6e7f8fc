package vfs

// Striped is a [File] whose data may be spread over servers, so that it takes
// more transfers at once to keep them all busy.
type Striped interface {
	// Servers returns how many its transfers go to, or 0 if it is not spread.
	Servers() int
	Stream() Stream
}

// Stream reads ahead, and may rely on where its earlier reads found the data. So
// it is as stale as they are, and must be dropped with them. It is safe for concurrent use.
type Stream interface {
	TryRead(into []byte, offset int64) (int, error)
}
