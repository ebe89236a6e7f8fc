package rpcrdma

import (
	"bytes"
	"cmp"
	"fmt"

	"github.com/crfs/crfs/internal/rpc/fabric"
)

// The private data of a connection: RFC 8797's eight bytes, and then crfs's,
// which a server sends only to a client that did.
//
//	f6 ab 0e 18 | 1 | flags | send KiB - 1 | receive KiB - 1
//	"crfs"      | 1 | features
//
// The one flag, remote invalidation, is never set.
const (
	standardMagic = "\xf6\xab\x0e\x18\x01"
	crfsMagic     = "crfs\x01"

	kiB = 1024
	// defaultInlineBytes carries a 4 KiB write with all its headers.
	defaultInlineBytes = 8 * kiB
)

type features uint8

const (
	featureControl     features = 1 << iota // CONTROL messages, and so fast buffers
	featureReadRead                         // the client pulls a reply's payload
	featureLongReplies                      // an offered reply chunk is always used
)

// terms is what one end offers, or what both have agreed on.
type terms struct {
	sendBytes, receiveBytes int
	features                features
}

func (t terms) encode() []byte {
	private := append([]byte(standardMagic), 0, byte(t.sendBytes/kiB-1), byte(t.receiveBytes/kiB-1))
	if t.features != 0 {
		private = append(append(private, crfsMagic...), byte(t.features))
	}
	return private
}

func parseTerms(private []byte) terms {
	_, rest, found := bytes.Cut(private, []byte(standardMagic))
	if !found || len(rest) < 3 {
		return terms{sendBytes: kiB, receiveBytes: kiB}
	}
	t := terms{sendBytes: (int(rest[1]) + 1) * kiB, receiveBytes: (int(rest[2]) + 1) * kiB}
	if rest, found = bytes.CutPrefix(rest[3:], []byte(crfsMagic)); found && len(rest) > 0 {
		t.features = features(rest[0])
	}
	return t
}

// agree returns the terms, as this end sees them, of a connection to peer.
func (t terms) agree(peer terms) terms {
	return terms{
		sendBytes: min(t.sendBytes, peer.receiveBytes), receiveBytes: min(t.receiveBytes, peer.sendBytes),
		features: t.features & peer.features,
	}
}

func (t terms) has(f features) bool { return t.features&f != 0 }

// reservedReceives is what a connection needs with one credit. A DONE takes a
// receive, but no credit.
func (t terms) reservedReceives() int {
	if t.has(featureReadRead) {
		return 2
	}
	return 1
}

// offer returns the terms of an end with the given inline threshold.
func offer(inlineBytes int, f features) (terms, error) {
	inlineBytes = cmp.Or(inlineBytes, defaultInlineBytes)
	if inlineBytes < kiB || inlineBytes > fabric.MaxMessageBytes || inlineBytes%kiB != 0 {
		return terms{}, fmt.Errorf("an inline threshold of %d bytes is not possible; give whole KiB from 1 to %d", inlineBytes, fabric.MaxMessageBytes/kiB)
	}
	return terms{sendBytes: inlineBytes, receiveBytes: inlineBytes, features: f}, nil
}
