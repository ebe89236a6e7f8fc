package oncrpc

import (
	"bytes"
	"encoding/hex"
	"errors"
	"reflect"
	"strings"
	"testing"
)

func unhex(text string) []byte {
	decoded, err := hex.DecodeString(strings.Join(strings.Fields(text), ""))
	if err != nil {
		panic(err)
	}
	return decoded
}

const (
	callStart = "00000007 00000000 00000002 000186a3 00000003 00000001"
	noAuth    = "00000000 00000000"
)

func TestCallLayout(t *testing.T) {
	call := &Call{XID: 7, Procedure: Procedure{100003, 3, 1}, Auth: Auth{Sys: true, UID: 5, GID: 6, Groups: []uint32{9}}}
	want := unhex(callStart + "00000001 00000018 00000000 00000000 00000005 00000006 00000001 00000009" + noAuth)
	if got := AppendCall(nil, call); !bytes.Equal(got, want) {
		t.Errorf("got %x, want %x", got, want)
	}
	call.Auth.Groups = make([]uint32, 100)
	if got := len(AppendCall(nil, call)); got != MaxCallHeaderBytes {
		t.Errorf("the longest header takes %d bytes", got)
	}
}

var callOutcomes = map[string]error{
	callStart + noAuth + noAuth: nil,
	callStart + "00000001 00000018 00000001 00000002 68690000 00000005 00000006 00000000" + noAuth: nil,
	"00000007 00000001 00000000":             ErrMalformed,
	"00000007":                               ErrMalformed,
	"00000007 00000000 00000003":             Refusal{Code: Denied, Low: 2, High: 2},
	callStart + noAuth:                       Refusal{Code: GarbageArgs},
	callStart + "00000001 ffffffff":          Refusal{Code: GarbageArgs},
	callStart + "00000006 00000000" + noAuth: Refusal{Code: Denied},
	callStart + "00000001 00000000" + noAuth: Refusal{Code: Denied},
	callStart + "00000001 00000058" + strings.Repeat("00000000", 4) + "00000011" + strings.Repeat("00000000", 17) + noAuth: Refusal{Code: Denied},
}

func TestParseCall(t *testing.T) {
	for message, want := range callOutcomes {
		if err := ParseCall(unhex(message), new(Request)); !errors.Is(err, want) {
			t.Errorf("%s: got %v, want %v", message, err, want)
		}
	}
}

func FuzzParseCall(f *testing.F) {
	for message := range callOutcomes {
		f.Add(unhex(message))
	}
	f.Fuzz(func(t *testing.T, message []byte) {
		var first, second Request
		if ParseCall(message, &first) != nil {
			return
		}
		again := append(AppendCall(nil, &Call{XID: first.XID, Procedure: first.Procedure, Auth: first.Auth}), first.Args...)
		if err := ParseCall(again, &second); err != nil || !reflect.DeepEqual(first, second) {
			t.Errorf("%+v became %+v, %v", first, second, err)
		}
	})
}

var refusalLayouts = map[Refusal]string{
	{Code: ProgramUnavailable}:               "00000007 00000001 00000000" + noAuth + "00000001",
	{Code: VersionMismatch, Low: 3, High: 4}: "00000007 00000001 00000000" + noAuth + "00000002 00000003 00000004",
	{Code: SystemError}:                      "00000007 00000001 00000000" + noAuth + "00000005",
	{Code: Denied}:                           "00000007 00000001 00000001 00000001 00000005",
	{Code: Denied, Low: 2, High: 2}:          "00000007 00000001 00000001 00000000 00000002 00000002",
}

func TestRefusalLayout(t *testing.T) {
	for why, layout := range refusalLayouts {
		if got := AppendRefusal(nil, 7, why); !bytes.Equal(got, unhex(layout)) {
			t.Errorf("%v: got %x, want %s", why, got, layout)
		}
		if xid, _, err := ParseReply(unhex(layout)); xid != 7 || !errors.Is(err, why) {
			t.Errorf("%s: got %d, %v", layout, xid, err)
		}
	}
}

func FuzzParseReply(f *testing.F) {
	for _, layout := range refusalLayouts {
		f.Add(unhex(layout))
	}
	f.Add(append(AppendReply(nil, 7), "data"...))
	f.Add(unhex("00000007 00000001 00000002"))
	f.Fuzz(func(t *testing.T, message []byte) {
		_, results, err := ParseReply(message)
		_, refused := errors.AsType[Refusal](err)
		switch {
		case err == nil && (len(results) > len(message)-ReplyHeaderBytes || !bytes.HasSuffix(message, results)):
			t.Errorf("the results %x are not what follows the header", results)
		case err != nil && refused == errors.Is(err, ErrMalformed):
			t.Errorf("%v is not exactly one of refused and malformed", err)
		}
	})
}
