package vfs

// Deferrer is a [File] whose source may defer a transfer for as long as it takes
// to make room or to fetch data. Read and Write wait for that. These fail with
// ErrLater instead, so that the caller can let go of what others need.
type Deferrer interface {
	TryRead(into []byte, offset int64) (int, error)
	// TryWrite may have applied part of a batch that it defers.
	TryWrite(batch Batch) (Attr, error)
}
