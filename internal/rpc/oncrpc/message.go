package oncrpc

import (
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/crfs/crfs/internal/rpc/xdr"
)

// Every field is a big-endian word, and an auth is a flavor and an opaque.
//
//	call:     xid | CALL  | 2 | program | version | procedure | auth | auth | arguments
//	accepted: xid | REPLY | 0 | auth | accept_stat | results, or the versions served
//	denied:   xid | REPLY | 1 | RPC_MISMATCH low high, or AUTH_ERROR auth_stat
//	AUTH_SYS: stamp | machine name | uid | gid | count | groups
const (
	typeCall, typeReply        = 0, 1
	accepted, denied           = 0, 1
	rpcMismatch, authError     = 0, 1
	flavorNone, flavorSys      = 0, 1
	rpcVersion                 = 2
	authTooWeak                = 5
	authNeedsTLS               = 0x63726673 // crfs's own, since other servers say authTooWeak for much else
	maxAuthBytes, maxNameBytes = 400, 255
	maxGroups                  = 16

	// MaxCallHeaderBytes is the most that AppendCall appends.
	MaxCallHeaderBytes = 60 + 4*maxGroups
	// ReplyHeaderBytes is what AppendReply appends.
	ReplyHeaderBytes = 24
)

// ErrMalformed is wrapped by the error for a message that breaks the protocol.
var ErrMalformed = errors.New("malformed RPC message")

// AppendCall appends what comes before a call's arguments.
func AppendCall(buf []byte, call *Call) []byte {
	buf = xdr.AppendWords(buf, call.XID, typeCall, rpcVersion, call.Program, call.Version, call.Number)
	if call.Auth.Sys {
		groups := call.Auth.Groups[:min(len(call.Auth.Groups), maxGroups)]
		count := uint32(len(groups))
		buf = xdr.AppendWords(buf, flavorSys, 20+4*count, 0, 0, call.Auth.UID, call.Auth.GID, count)
		buf = xdr.AppendWords(buf, groups...)
	} else {
		buf = xdr.AppendWords(buf, flavorNone, 0)
	}
	return xdr.AppendWords(buf, flavorNone, 0)
}

// AppendReply appends what comes before the results of a call that ran.
func AppendReply(buf []byte, xid uint32) []byte {
	return xdr.AppendWords(buf, xid, typeReply, accepted, flavorNone, 0, 0)
}

// AppendRefusal appends the whole reply to a call that did not run. A Denied
// that names versions is a mismatch of RPC's own version.
func AppendRefusal(buf []byte, xid uint32, why Refusal) []byte {
	switch {
	case why.Code == Denied && why.High != 0:
		return xdr.AppendWords(buf, xid, typeReply, denied, rpcMismatch, why.Low, why.High)
	case why.Code == Denied:
		return xdr.AppendWords(buf, xid, typeReply, denied, authError, authTooWeak)
	case why.Code == NeedsTLS:
		return xdr.AppendWords(buf, xid, typeReply, denied, authError, authNeedsTLS)
	case why.Code == VersionMismatch:
		return xdr.AppendWords(buf, xid, typeReply, accepted, flavorNone, 0, uint32(why.Code), why.Low, why.High)
	default:
		return xdr.AppendWords(buf, xid, typeReply, accepted, flavorNone, 0, uint32(why.Code))
	}
}

func readAuth(c *xdr.Codec) (flavor uint32, body []byte) {
	flavor = c.Next()
	c.Opaque(&body, maxAuthBytes)
	return flavor, body
}

// ParseCall fills req from a message, reusing the memory of req.Auth.Groups,
// and leaves all that follows the header in req.Args. A Refusal is to be sent
// to the peer; after any other error there is no call to answer.
func ParseCall(message []byte, req *Request) error {
	c := xdr.Decoder(message)
	req.XID = c.Next()
	kind, version := c.Next(), c.Next()
	if c.Err() != nil || kind != typeCall {
		return fmt.Errorf("%w: it is not a call", ErrMalformed)
	}
	if version != rpcVersion {
		return Refusal{Code: Denied, Low: rpcVersion, High: rpcVersion}
	}
	req.Procedure = Procedure{Program: c.Next(), Version: c.Next(), Number: c.Next()}
	flavor, credential := readAuth(c)
	readAuth(c)
	if c.Err() != nil {
		return Refusal{Code: GarbageArgs}
	}
	req.Args = c.Bytes()
	req.Auth = Auth{Groups: req.Auth.Groups[:0]}
	if flavor == flavorNone || flavor == flavorSys && parseAuthSys(credential, &req.Auth) {
		return nil
	}
	return Refusal{Code: Denied}
}

func parseAuthSys(body []byte, auth *Auth) bool {
	c := xdr.Decoder(body)
	c.Next()
	var machine []byte
	c.Opaque(&machine, maxNameBytes)
	auth.Sys, auth.UID, auth.GID = true, c.Next(), c.Next()
	count := c.Next()
	for range min(count, maxGroups) {
		auth.Groups = append(auth.Groups, c.Next())
	}
	return c.Err() == nil && count <= maxGroups
}

// ParseReply returns a reply's XID and all that follows its header. With a
// Refusal or ErrNeedsTLS the XID is valid too.
func ParseReply(message []byte) (xid uint32, results []byte, err error) {
	c := xdr.Decoder(message)
	xid = c.Next()
	if c.Next() != typeReply {
		c.Fail("it is not a reply")
	}
	var why Refusal
	switch c.Next() {
	case accepted:
		readAuth(c)
		if why.Code = RefusalCode(c.Next()); why.Code == VersionMismatch {
			why.Low, why.High = c.Next(), c.Next()
		} else if why.Code > SystemError {
			c.Fail("an unknown accept status")
		}
	case denied:
		if why.Code = Denied; c.Next() == rpcMismatch {
			why.Low, why.High = c.Next(), c.Next()
		} else if len(c.Bytes()) >= 4 && c.Next() == authNeedsTLS {
			return xid, nil, ErrNeedsTLS
		}
	default:
		c.Fail("an unknown reply status")
	}
	switch {
	case c.Err() != nil:
		return 0, nil, fmt.Errorf("%w: %w", ErrMalformed, c.Err())
	case why.Code != 0:
		return xid, nil, why
	}
	return xid, c.Bytes(), nil
}

// SplitPayload divides a whole body where a PayloadLocator points. It reports
// false if the body does not hold as many bytes as its length word claims.
func SplitPayload(body []byte, offset int) (head, payload []byte, ok bool) {
	length, ok := PayloadLength(body, offset)
	if !ok || length > len(body)-offset {
		return nil, nil, false
	}
	return body[:offset:offset], body[offset : offset+length], true
}

// PayloadLength reads the length word that ends at offset.
func PayloadLength(prefix []byte, offset int) (length int, ok bool) {
	if offset < 4 || offset > len(prefix) {
		return 0, false
	}
	return int(binary.BigEndian.Uint32(prefix[offset-4:])), true
}

var zeros [3]byte

// Padding returns the zeros that follow an opaque of length bytes.
func Padding(length int) []byte { return zeros[:xdr.Pad(length)] }
