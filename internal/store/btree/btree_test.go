package btree

import (
	"maps"
	"math"
	"slices"
	"testing"

	"github.com/crfs/crfs/internal/testenv"
)

func TestAgreesWithAMap(t *testing.T) {
	rng := testenv.Rand(t)
	var m, frozen Map[int]
	model, frozenModel := map[int64]int{}, map[int64]int{}
	same := func(m *Map[int], model map[int64]int) {
		var keys []int64
		for key, value := range m.All() {
			keys = append(keys, key)
			if value != model[key] {
				t.Fatalf("key %d has %d, want %d", key, value, model[key])
			}
		}
		if want := slices.Sorted(maps.Keys(model)); !slices.Equal(keys, want) {
			t.Fatalf("the keys are %v, want %v", keys, want)
		}
	}
	for step := range 20_000 {
		key := rng.Int64N(int64(step/4 + 1))
		if rng.IntN(20) > 0 {
			m.Set(key, step)
			model[key] = step
		} else {
			last := key + rng.Int64N(1<<rng.IntN(1+step%1000/100))
			m.Remove(key, last)
			for ; key <= last; key++ {
				delete(model, key)
			}
		}
		if step%500 == 0 {
			same(&m, model)
			same(&frozen, frozenModel)
			frozen, frozenModel = m.Clone(), maps.Clone(model)
		}
	}
	m.Remove(0, math.MaxInt64)
	same(&m, nil)
	same(&frozen, frozenModel)
}
