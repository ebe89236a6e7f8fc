package mirror

import "testing"

// The label is part of the store's format, so these bytes never change.
func TestALabelOfFormatOneIsRead(t *testing.T) {
	stored := make([]byte, slotBytes)
	copy(stored, "crfs-lb1\x3e\xf4\xf3\x75"+
		"\x00\x00\x00\x00\x00\x00\x00\x05\x00\x00\x00\x01\x00\x00\x00\x01"+
		"the node's name.the pair's name.\x00\x00\x00\x00\x00\x00\x00\x03"+
		"the other node..\x00\x00\x00\x00\x40\x00\x00\x00")
	want := slot{5, Label{
		Role: Leading, Arbitrated: true, Epoch: 3, SizeBytes: 1 << 30,
		Node: ID([]byte("the node's name.")), Pair: ID([]byte("the pair's name.")), Mirror: ID([]byte("the other node..")),
	}}
	if got := decodeSlot(stored); got != want {
		t.Errorf("got %#v, want %#v", got, want)
	}
}
