package engine

import (
	"fmt"
	"math/rand/v2"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/internal/vfs"
)

// TestRandomCallsMatchAModel has several files fight over a tiny pool, on a
// source whose calls finish in any order.
func TestRandomCallsMatchAModel(t *testing.T) {
	h := newHarness(t, Config{PoolBytes: 512 * kiB, ChunkBytes: 128 * kiB})
	h.spy.on(func(event) error {
		if rand.IntN(4) == 0 {
			time.Sleep(rand.N(500 * time.Microsecond))
		}
		return nil
	})
	seeds := testenv.Rand(t)
	for i := range 4 {
		name, random := fmt.Sprint(i), rand.New(rand.NewPCG(seeds.Uint64(), 0))
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			m := model{harness: &harness{Engine: h.Engine, t: t, spy: h.spy, dir: h.dir}, name: name, random: random}
			m.opens = [2]*File{m.create(name), m.open(name, vfs.Read|vfs.Write)}
			for range testenv.Number(t, "CRFS_STEPS", 1000) {
				m.step()
			}
			m.must(m.opens[0].Close())
			m.wantStored(name, m.want)
		})
	}
}

type model struct {
	*harness
	name   string
	random *rand.Rand
	opens  [2]*File
	want   []byte
	cursor int // where the last read or write ended
}

var noise = testenv.Bytes(1, miB)

func (m *model) resize(size int) {
	m.want = append(m.want, make([]byte, max(size-len(m.want), 0))...)[:size]
}

func (m *model) step() {
	which := m.random.IntN(len(m.opens))
	f, offset, length := m.opens[which], m.cursor%miB, 1+m.random.IntN(1<<m.random.IntN(19))
	if m.random.IntN(3) == 0 {
		offset = m.random.IntN(miB)
	}
	data := noise[m.random.IntN(len(noise)-length):][:length]
	var err error
	switch choice := m.random.IntN(100); {
	case choice < 65:
		err = f.WriteAt(data, int64(offset))
		m.resize(max(len(m.want), offset+length))
		m.cursor = offset + copy(m.want[offset:], data)
	case choice < 70:
		_, err = f.Append(data)
		m.want = append(m.want, data...)
	case choice < 80:
		for range 3 {
			m.wantRead(f, int64(offset), length, m.want[min(offset, len(m.want)):min(offset+length, len(m.want))])
			offset += length
		}
		m.cursor = offset
	case choice < 83:
		_, err = f.Truncate(int64(offset))
		m.resize(offset)
	case choice < 86:
		_, err = f.Allocate(unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, int64(offset), int64(length))
		clear(m.want[min(offset, len(m.want)):min(offset+length, len(m.want))])
	case choice < 89:
		m.must(f.Close())
		m.wantStored(m.name, m.want)
		m.opens[which] = m.open(m.name, vfs.Read|vfs.Write)
	default:
		if got := m.resolve(m.name).Attr.Size; got != int64(len(m.want)) {
			m.t.Fatalf("the size is %d, want %d", got, len(m.want))
		}
	}
	m.must(err)
}
