// Package xdr reads and writes XDR (RFC 4506).
//
// A message describes its layout once, in a Code method that hands each field
// to a [Codec]. The same method then encodes and decodes, so the two cannot
// drift apart.
package xdr

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math"
)

// ErrMalformed is wrapped by every decoding error.
var ErrMalformed = errors.New("malformed XDR")

// Message is anything with an XDR layout.
type Message interface{ Code(c *Codec) }

// Void is the arguments or results of a procedure that has none.
type Void struct{}

func (Void) Code(*Codec) {}

// Codec either appends values to a buffer or takes them from one. Once
// decoding has failed every later value is zero, so Code methods check nothing.
type Codec struct {
	buf      []byte
	offset   int
	decoding bool
	err      error
}

// Encoder returns a Codec that appends to buf.
func Encoder(buf []byte) *Codec { return &Codec{buf: buf} }

// Decoder returns a Codec that reads buf. Decoded byte slices point into it.
func Decoder(buf []byte) *Codec { return &Codec{buf: buf, decoding: true} }

// Append appends the encoding of m to buf.
func Append(buf []byte, m Message) []byte {
	c := Encoder(buf)
	m.Code(c)
	return c.buf
}

// AppendWords appends the encoding of unsigned ints to buf.
func AppendWords(buf []byte, words ...uint32) []byte {
	for _, word := range words {
		buf = binary.BigEndian.AppendUint32(buf, word)
	}
	return buf
}

// Decode fills m from the start of buf.
func Decode(buf []byte, m Message) error {
	c := Decoder(buf)
	m.Code(c)
	return c.err
}

// Pad returns how many zeros follow an opaque of length bytes.
func Pad(length int) int { return -length & 3 }

// Decoding reports whether values flow from the buffer into the message.
func (c *Codec) Decoding() bool { return c.decoding }

// Bytes returns what has been encoded, or what is left to decode.
func (c *Codec) Bytes() []byte { return c.buf[c.offset:] }

// Offset returns how many bytes have been decoded.
func (c *Codec) Offset() int { return c.offset }

// Err returns the first decoding error.
func (c *Codec) Err() error { return c.err }

// Fail rejects the message being decoded.
func (c *Codec) Fail(why string) {
	if c.err == nil {
		c.err = fmt.Errorf("%w: %s at byte %d", ErrMalformed, why, c.offset)
	}
}

// take returns the next length bytes and skips their padding, or returns nil.
func (c *Codec) take(length int) []byte {
	if c.err != nil || length+Pad(length) > len(c.buf)-c.offset {
		c.Fail("the message ends early")
		return nil
	}
	start := c.offset
	c.offset += length + Pad(length)
	return c.buf[start : start+length : start+length]
}

// word and hyper are not generic: a call from another package into generic code
// moves its arguments to the heap.
func (c *Codec) word(v, limit uint32) uint32 {
	if !c.decoding {
		c.buf = binary.BigEndian.AppendUint32(c.buf, v)
		return v
	}
	b := c.take(4)
	if b == nil {
		return 0
	}
	if v = binary.BigEndian.Uint32(b); v > limit {
		c.Fail("a value is out of range")
		return 0
	}
	return v
}

func (c *Codec) hyper(v uint64) uint64 {
	if !c.decoding {
		c.buf = binary.BigEndian.AppendUint64(c.buf, v)
		return v
	}
	if b := c.take(8); b != nil {
		return binary.BigEndian.Uint64(b)
	}
	return 0
}

// Uint32 codes an unsigned int.
func (c *Codec) Uint32(v *uint32) {
	if word := c.word(*v, math.MaxUint32); c.decoding {
		*v = word
	}
}

// Next decodes an unsigned int. Unlike Uint32 it moves nothing to the heap.
func (c *Codec) Next() uint32 { return c.word(0, math.MaxUint32) }

// Uint64 codes an unsigned hyper.
func (c *Codec) Uint64(v *uint64) {
	if hyper := c.hyper(*v); c.decoding {
		*v = hyper
	}
}

// Int64 codes a hyper.
func (c *Codec) Int64(v *int64) {
	if hyper := c.hyper(uint64(*v)); c.decoding {
		*v = int64(hyper)
	}
}

// Word codes a small integer or an enum in 32 bits.
func Word[T ~uint8 | ~uint16 | ~uint32 | ~int](c *Codec, v *T) {
	if word := c.word(uint32(*v), uint32(^T(0))); c.decoding {
		*v = T(word)
	}
}

// Hyper codes any 64-bit integer.
func Hyper[T ~uint64 | ~int64](c *Codec, v *T) {
	if hyper := c.hyper(uint64(*v)); c.decoding {
		*v = T(hyper)
	}
}

// Bool codes a bool and returns it, for optional data that follows.
func (c *Codec) Bool(v *bool) bool {
	var word uint32
	if *v {
		word = 1
	}
	c.Uint32(&word)
	if c.decoding {
		if word > 1 {
			c.Fail("a bool is neither 0 nor 1")
		}
		*v = word == 1
	}
	return *v
}

// Fixed codes an opaque whose length both ends know.
func (c *Codec) Fixed(v []byte) {
	if c.decoding {
		clear(v[copy(v, c.take(len(v))):])
		return
	}
	c.buf = append(append(c.buf, v...), make([]byte, Pad(len(v)))...)
}

// length codes the count before a variable-length item.
func (c *Codec) length(n, limit int) int {
	if n = int(c.word(uint32(n), math.MaxUint32)); c.decoding && n > limit {
		c.Fail(fmt.Sprintf("a length of %d passes the limit of %d", n, limit))
		return 0
	}
	return n
}

// Opaque codes bytes with their length. Decoding refuses more than limit.
func (c *Codec) Opaque(v *[]byte, limit int) {
	if n := c.length(len(*v), limit); c.decoding {
		*v = c.take(n)
	} else {
		c.Fixed(*v)
	}
}

// String codes a string. Decoding refuses more than limit bytes.
func String[T ~string](c *Codec, v *T, limit int) {
	if n := c.length(len(*v), limit); c.decoding {
		*v = T(c.take(n))
	} else {
		c.buf = append(append(c.buf, *v...), make([]byte, Pad(n))...)
	}
}

// Array codes a counted array. Decoding refuses more than limit elements.
func Array[T any](c *Codec, v *[]T, limit int, code func(*Codec, *T)) {
	n := c.length(len(*v), limit)
	if c.decoding {
		*v = nil
		// A count that the bytes cannot back must not size an allocation.
		if n > len(c.Bytes())/4 {
			c.Fail("the message ends early")
		} else if n > 0 {
			*v = make([]T, n)
		}
	}
	for i := range *v {
		code(c, &(*v)[i])
	}
}
