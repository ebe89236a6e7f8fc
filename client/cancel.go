package client

import "context"

// detached runs call, and stops waiting for it when ctx ends. The call goes on:
// to abandon a request in flight would end the connection that others share.
func detached[T any](ctx context.Context, call func() (T, error)) (none T, err error) {
	if ctx.Err() != nil {
		return none, context.Cause(ctx)
	}
	var result T
	done := make(chan error, 1)
	go func() {
		var err error
		result, err = call()
		done <- err
	}()
	select {
	case err := <-done:
		return result, err
	case <-ctx.Done():
		return none, context.Cause(ctx)
	}
}
