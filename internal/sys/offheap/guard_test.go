package offheap

import "testing"

func TestGuardLetsBugsPanic(t *testing.T) {
	defer func() {
		if recover() == nil {
			t.Error("a nil dereference was swallowed")
		}
	}()
	var missing *int
	_ = Guard(func() { *missing = 1 })
}
