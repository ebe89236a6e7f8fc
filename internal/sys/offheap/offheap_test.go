package offheap

import "testing"

func TestFindKnowsOnlyOpenMappings(t *testing.T) {
	m, err := Alloc("test", 8192)
	if err != nil {
		t.Fatal(err)
	}
	inner := m.Bytes()[100:8192]
	if found, offset := Find(inner); found != m || offset != 100 {
		t.Errorf("found %p at %d; want %p at 100", found, offset, m)
	}
	if found, _ := Find(make([]byte, 10)); found != nil {
		t.Error("found heap memory")
	}
	if m.File().Truncate(0) == nil {
		t.Error("the memory could be shrunk under a peer")
	}
	notified := 0
	m.OnClose(func() { notified += 1 + int(inner[0]) })
	m.OnClose(func() { t.Error("a cancelled watcher ran") })()
	if err := m.Close(); err != nil || notified != 1 {
		t.Errorf("Close: %v, with %d notices", err, notified)
	}
	if found, _ := Find(inner); found != nil || m.Close() == nil {
		t.Error("the mapping outlived Close")
	}
}
