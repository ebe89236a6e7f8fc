package xdr

import (
	"bytes"
	"encoding/hex"
	"errors"
	"reflect"
	"testing"
)

type sample struct {
	small  uint8
	offset int64
	set    bool
	name   string
	data   []byte
	list   []uint32
}

func (s *sample) Code(c *Codec) {
	Word(c, &s.small)
	c.Int64(&s.offset)
	c.Bool(&s.set)
	String(c, &s.name, 8)
	c.Opaque(&s.data, 8)
	Array(c, &s.list, 1<<30, (*Codec).Uint32)
}

var (
	value   = sample{7, -2, true, "crfs!", []byte{9}, []uint32{1, 2}}
	wire, _ = hex.DecodeString("00000007" + "fffffffffffffffe" + "00000001" + "000000056372667321000000" + "0000000109000000" + "000000020000000100000002")
)

func TestLayout(t *testing.T) {
	if got := Append(nil, &value); !bytes.Equal(got, wire) {
		t.Errorf("encoded %x; want %x", got, wire)
	}
	var got sample
	if err := Decode(wire, &got); err != nil || !reflect.DeepEqual(got, value) {
		t.Errorf("decoded %+v, %v", got, err)
	}
}

func TestMalformedInputIsRefused(t *testing.T) {
	for length := range len(wire) {
		if err := Decode(wire[:length], &sample{}); !errors.Is(err, ErrMalformed) {
			t.Errorf("cut to %d bytes: %v", length, err)
		}
	}
	for what, at := range map[string]int{"a wide uint8": 2, "a third bool": 15, "a long string": 19, "a huge array": 36} {
		bad := bytes.Clone(wire)
		bad[at] = 9
		if err := Decode(bad, &sample{}); !errors.Is(err, ErrMalformed) {
			t.Errorf("%s: %v", what, err)
		}
	}
}
