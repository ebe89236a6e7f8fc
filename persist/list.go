package persist

import (
	"iter"
	"slices"
)

// leafItems makes a full leaf of extents or names one page.
const leafItems = 128

type item[V any] struct {
	key   int64
	value V
}

type leaf[V any] struct {
	items  []item[V] // never empty
	shared bool      // with a clone, so copy before changing
}

// list is an ordered map, built as a B-tree of two levels. It is as small as a
// slice for the many files with one extent, stays cheap to insert into at
// millions, and is cloned without copying its items.
type list[V any] struct {
	leaves []leaf[V]
}

// find returns the place of the last item whose key is at most key. The index
// is -1 if there is none.
func (l *list[V]) find(key int64) (leafIndex, index int) {
	if len(l.leaves) == 0 {
		return 0, -1
	}
	low, high := 0, len(l.leaves)-1
	if l.leaves[high].items[0].key <= key {
		low = high // files and directories mostly grow at the end
	}
	for low < high {
		if middle := (low + high + 1) / 2; l.leaves[middle].items[0].key <= key {
			low = middle
		} else {
			high = middle - 1
		}
	}
	items := l.leaves[low].items
	first, last := -1, len(items)-1
	if items[last].key <= key {
		first = last
	}
	for first < last {
		if middle := (first + last + 1) / 2; items[middle].key <= key {
			first = middle
		} else {
			last = middle - 1
		}
	}
	return low, first
}

// floor returns the last item whose key is at most key.
func (l *list[V]) floor(key int64) (item[V], bool) {
	at, index := l.find(key)
	if index < 0 {
		return item[V]{}, false
	}
	return l.leaves[at].items[index], true
}

// from yields the floor of key, if there is one, and all that follows.
func (l *list[V]) from(key int64) iter.Seq2[int64, V] {
	return func(yield func(int64, V) bool) {
		at, index := l.find(key)
		for index = max(index, 0); at < len(l.leaves); at, index = at+1, 0 {
			for _, it := range l.leaves[at].items[index:] {
				if !yield(it.key, it.value) {
					return
				}
			}
		}
	}
}

func (l *list[V]) all() iter.Seq2[int64, V] { return l.from(-1) }

func (l *list[V]) set(key int64, value V) {
	it := item[V]{key, value}
	if len(l.leaves) == 0 {
		l.leaves = []leaf[V]{{items: []item[V]{it}}}
		return
	}
	at, index := l.find(key)
	items := l.leaves[at].items
	switch {
	case index >= 0 && items[index].key == key:
		l.own(at).items[index] = it
	case len(items) < leafItems:
		own := l.own(at)
		own.items = slices.Insert(own.items, index+1, it)
	case index == leafItems-1 && at == len(l.leaves)-1:
		l.leaves = append(l.leaves, leaf[V]{items: append(make([]item[V], 0, leafItems), it)})
	default:
		l.leaves[at] = leaf[V]{items: slices.Clone(items[:leafItems/2])}
		l.leaves = slices.Insert(l.leaves, at+1, leaf[V]{items: slices.Clone(items[leafItems/2:])})
		l.set(key, value)
	}
}

// remove deletes the keys from first to last, inclusive.
func (l *list[V]) remove(first, last int64) {
	if len(l.leaves) == 0 {
		return
	}
	low, before := l.find(first - 1)
	high, through := l.find(last)
	if low == high {
		l.cut(low, before+1, through+1)
		return
	}
	l.cut(high, 0, through+1)
	l.leaves = slices.Delete(l.leaves, low+1, high)
	l.cut(low, before+1, len(l.leaves[low].items))
}

// detach removes and returns the leaves between those of two keys.
func (l *list[V]) detach(first, last int64) []leaf[V] {
	low, _ := l.find(first)
	high, _ := l.find(last)
	if high-low < 2 {
		return nil
	}
	between := slices.Clone(l.leaves[low+1 : high])
	l.leaves = slices.Delete(l.leaves, low+1, high)
	return between
}

// cut deletes items[from:to] of one leaf, and gives back the memory of a leaf
// that is left mostly empty.
func (l *list[V]) cut(at, from, to int) {
	switch to - from {
	case 0:
	case len(l.leaves[at].items):
		if l.leaves = slices.Delete(l.leaves, at, at+1); len(l.leaves) == 0 {
			l.leaves = nil
		}
	default:
		own := l.own(at)
		if own.items = slices.Delete(own.items, from, to); len(own.items) < cap(own.items)/3 {
			own.items = slices.Clone(own.items)
		}
	}
}

func (l *list[V]) own(at int) *leaf[V] {
	own := &l.leaves[at]
	if own.shared {
		*own = leaf[V]{items: slices.Clone(own.items)}
	}
	return own
}

// share readies l for clones, which then only read it, until it changes.
func (l *list[V]) share() {
	for i := range l.leaves {
		if !l.leaves[i].shared {
			l.leaves[i].shared = true
		}
	}
}

// clone returns a copy that later changes to l do not touch.
func (l *list[V]) clone() list[V] {
	l.share()
	return list[V]{leaves: slices.Clone(l.leaves)}
}
