// Package btree is an ordered map with integer keys and cheap clones.
package btree

import (
	"iter"
	"slices"
)

// LeafItems makes a full leaf of 32-byte items one page.
const LeafItems = 128

// Item is one entry of a Map.
type Item[V any] struct {
	Key   int64
	Value V
}

// Leaf holds neighbouring items. Callers must not change them.
type Leaf[V any] struct {
	Items  []Item[V] // never empty
	shared bool      // with a clone, so copy before changing
}

// Map is an ordered map, built as a B-tree of two levels. It is as small as a
// slice for the many files with one extent, stays cheap to insert into at
// millions, and is cloned without copying its items.
type Map[V any] struct {
	leaves []Leaf[V]
}

// find returns the place of the last item whose key is at most key. The index
// is -1 if there is none.
func (m *Map[V]) find(key int64) (leafIndex, index int) {
	if len(m.leaves) == 0 {
		return 0, -1
	}
	low, high := 0, len(m.leaves)-1
	if m.leaves[high].Items[0].Key <= key {
		low = high // files and directories mostly grow at the end
	}
	for low < high {
		if middle := (low + high + 1) / 2; m.leaves[middle].Items[0].Key <= key {
			low = middle
		} else {
			high = middle - 1
		}
	}
	items := m.leaves[low].Items
	first, last := -1, len(items)-1
	if items[last].Key <= key {
		first = last
	}
	for first < last {
		if middle := (first + last + 1) / 2; items[middle].Key <= key {
			first = middle
		} else {
			last = middle - 1
		}
	}
	return low, first
}

// Floor returns the last item whose key is at most key.
func (m *Map[V]) Floor(key int64) (Item[V], bool) {
	at, index := m.find(key)
	if index < 0 {
		return Item[V]{}, false
	}
	return m.leaves[at].Items[index], true
}

// From yields the floor of key, if there is one, and all that follows.
func (m *Map[V]) From(key int64) iter.Seq2[int64, V] {
	return func(yield func(int64, V) bool) {
		at, index := m.find(key)
		for index = max(index, 0); at < len(m.leaves); at, index = at+1, 0 {
			for _, it := range m.leaves[at].Items[index:] {
				if !yield(it.Key, it.Value) {
					return
				}
			}
		}
	}
}

func (m *Map[V]) All() iter.Seq2[int64, V] { return m.From(-1) }

// Leaves returns the items in groups, for work that goes in steps.
func (m *Map[V]) Leaves() []Leaf[V] { return m.leaves }

func (m *Map[V]) Set(key int64, value V) {
	it := Item[V]{key, value}
	if len(m.leaves) == 0 {
		m.leaves = []Leaf[V]{{Items: []Item[V]{it}}}
		return
	}
	at, index := m.find(key)
	items := m.leaves[at].Items
	switch {
	case index >= 0 && items[index].Key == key:
		m.own(at).Items[index] = it
	case len(items) < LeafItems:
		own := m.own(at)
		own.Items = slices.Insert(own.Items, index+1, it)
	case index == LeafItems-1 && at == len(m.leaves)-1:
		m.leaves = append(m.leaves, Leaf[V]{Items: append(make([]Item[V], 0, LeafItems), it)})
	default:
		m.leaves[at] = Leaf[V]{Items: slices.Clone(items[:LeafItems/2])}
		m.leaves = slices.Insert(m.leaves, at+1, Leaf[V]{Items: slices.Clone(items[LeafItems/2:])})
		m.Set(key, value)
	}
}

// Remove deletes the keys from first to last, inclusive.
func (m *Map[V]) Remove(first, last int64) {
	if len(m.leaves) == 0 {
		return
	}
	low, before := m.find(first - 1)
	high, through := m.find(last)
	if low == high {
		m.cut(low, before+1, through+1)
		return
	}
	m.cut(high, 0, through+1)
	m.leaves = slices.Delete(m.leaves, low+1, high)
	m.cut(low, before+1, len(m.leaves[low].Items))
}

// Detach removes and returns the leaves between those of two keys.
func (m *Map[V]) Detach(first, last int64) []Leaf[V] {
	low, _ := m.find(first)
	high, _ := m.find(last)
	if high-low < 2 {
		return nil
	}
	between := slices.Clone(m.leaves[low+1 : high])
	m.leaves = slices.Delete(m.leaves, low+1, high)
	return between
}

// cut deletes items[from:to] of one leaf, and gives back the memory of a leaf
// that is left mostly empty.
func (m *Map[V]) cut(at, from, to int) {
	switch to - from {
	case 0:
	case len(m.leaves[at].Items):
		if m.leaves = slices.Delete(m.leaves, at, at+1); len(m.leaves) == 0 {
			m.leaves = nil
		}
	default:
		own := m.own(at)
		if own.Items = slices.Delete(own.Items, from, to); len(own.Items) < cap(own.Items)/3 {
			own.Items = slices.Clone(own.Items)
		}
	}
}

func (m *Map[V]) own(at int) *Leaf[V] {
	own := &m.leaves[at]
	if own.shared {
		*own = Leaf[V]{Items: slices.Clone(own.Items)}
	}
	return own
}

// Share readies m for clones, which then only read it, until it changes.
func (m *Map[V]) Share() {
	for i := range m.leaves {
		if !m.leaves[i].shared {
			m.leaves[i].shared = true
		}
	}
}

// Clone returns a copy that later changes to m do not touch.
func (m *Map[V]) Clone() Map[V] {
	m.Share()
	return Map[V]{leaves: slices.Clone(m.leaves)}
}
