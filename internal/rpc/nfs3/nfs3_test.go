package nfs3

import (
	"encoding/hex"
	"errors"
	"fmt"
	"reflect"
	"strings"
	"syscall"
	"testing"

	"github.com/crfs/crfs/internal/rpc/xdr"
	"github.com/crfs/crfs/internal/vfs"
)

// Both ends share each layout, so only bytes worked out from RFC 1813 can show
// that one is wrong.
func TestLayouts(t *testing.T) {
	attr := Attr{FSID: 9, Attr: vfs.Attr{
		Ino: 10, Mode: syscall.S_IFCHR | 0o644, Nlink: 2, UID: 3, GID: 4, Size: 5, UsedBytes: 6, Major: 7, Minor: 8,
		Atime: -1, Mtime: 11*nanosPerSecond + 12, Ctime: MaxTime + 1,
	}}
	change := vfs.Change{Fields: vfs.SetGID | vfs.SetSize | vfs.SetAtimeNow | vfs.SetMtime, GID: 4, Size: 5, Mtime: 6}
	for _, c := range []struct {
		message xdr.Message
		words   string
	}{
		{&attr, "4 1a4 2 3 4 0 5 0 6 7 8 0 9 0 a 0 0 b c ffffffff 3b9ac9ff"},
		{&SetAttrArgs{Handle: "h", Change: change, Guarded: true, Ctime: 7}, "1 68000000 0 0 1 4 1 0 5 1 2 0 6 1 0 7"},
		{&WriteArgs{RangeArgs{"h", 1 << 32, 3}, FileSync}, "1 68000000 1 0 3 2 3"},
		{&WriteResult{WCC: WCC{Before: PreOp{true, 1, 2, 3}}, Count: 4, Stability: DataSync, Verifier: 5}, "0 1 0 1 0 2 0 3 0 4 1 0 5"},
		{&ReadResult{Count: 3, EOF: true}, "0 0 3 1 3"},
		{&ReadResult{Status: ErrStale, Count: 3}, "46 0"},
		{&CreateArgs{Where: Where{"h", "name"}, Mode: Exclusive, Verifier: 1}, "1 68000000 4 6e616d65 2 0 1"},
		{&MknodArgs{Where: Where{"h", ""}, Type: syscall.S_IFBLK, Major: 1, Minor: 2}, "1 68000000 0 3 0 0 0 0 0 0 1 2"},
		{&MakeResult{Handle: "h"}, "0 1 1 68000000 0 0 0"},
		{&ReadDirResult{Plus: true, Entries: []DirEntry{{Ino: 1, Name: ".", Cookie: 2}}, EOF: true}, "0 0 0 0 1 0 1 1 2e000000 0 2 0 0 0 1"},
		{&ExportResult{[]Export{{"/", []string{"a"}}}}, "1 1 2f000000 1 1 61000000 0 0"},
	} {
		want := ""
		for word := range strings.FieldsSeq(c.words) {
			want += strings.Repeat("0", 8-len(word)) + word
		}
		if got := hex.EncodeToString(xdr.Append(nil, c.message)); got != want {
			t.Errorf("%T:\n got %s\nwant %s", c.message, got, want)
		}
	}
}

func TestListingSizes(t *testing.T) {
	present := PostOp{Present: true, Attr: Attr{Attr: vfs.Attr{Mode: syscall.S_IFREG}}}
	for _, plus := range []bool{false, true} {
		result, want := ReadDirResult{Plus: plus, Dir: present}, EmptyListingBytes
		for _, entry := range []DirEntry{{Name: "a"}, {Name: "four", Handle: "handle"}, {Name: "five!", Attr: present}} {
			result.Entries, want = append(result.Entries, entry), want+entry.EncodedBytes(plus)
			if got := len(xdr.Append(nil, &result)); got != want {
				t.Errorf("plus %v, up to %q: %d bytes, reckoned as %d", plus, entry.Name, got, want)
			}
		}
	}
}

func TestPayloadsAreFoundOnlyWhenTheirLengthHasCome(t *testing.T) {
	argsOf := func(number uint32) func([]byte) (int, bool) {
		return func(prefix []byte) (int, bool) { return ArgsPayloadAt(number, prefix) }
	}
	for _, c := range []struct {
		message xdr.Message
		locate  func([]byte) (int, bool)
		has     bool
	}{
		{&WriteArgs{RangeArgs: RangeArgs{Handle: "h", Count: 9}}, argsOf(ProcWrite), true},
		{&SymlinkArgs{Where: Where{"h", "name"}, Length: 9}, argsOf(ProcSymlink), true},
		{&RangeArgs{Handle: "h", Count: 9}, argsOf(ProcRead), false},
		{&ReadResult{Count: 9}, ReadPayloadAt, true},
		{&ReadResult{Status: ErrIO}, ReadPayloadAt, false},
		{&ReadLinkResult{Length: 9}, ReadLinkPayloadAt, true},
		{&ReadLinkResult{Status: ErrInval}, ReadLinkPayloadAt, false},
	} {
		head := xdr.Append(nil, c.message)
		whole := append(head, "the payload"...)
		for length := range whole {
			if offset, ok := c.locate(whole[:length]); ok != (c.has && length >= len(head)) || ok && offset != len(head) {
				t.Errorf("%T, %d bytes of %d: found %v at %d", c.message, length, len(head), ok, offset)
			}
		}
	}
}

func TestStatusesAndErrors(t *testing.T) {
	for err, want := range map[error]Status{
		nil: OK, fmt.Errorf("wrapped: %w", syscall.ENOTEMPTY): ErrNotEmpty, syscall.EINVAL: ErrInval, syscall.ESTALE: ErrStale,
		vfs.ErrLater: ErrJukebox, vfs.ErrChecksum: ErrIO, syscall.ENOMEM: ErrIO, StatusError(ErrNotSync): ErrNotSync,
	} {
		if got := StatusOf(err); got != want {
			t.Errorf("%v gives %v, want %v", err, got, want)
		}
	}
	for status, want := range map[Status]error{
		OK: nil, ErrAccess: syscall.EACCES, ErrBadHandle: syscall.ESTALE, ErrJukebox: vfs.ErrLater, 12345: StatusError(12345),
	} {
		if got := status.Err(); !errors.Is(got, want) {
			t.Errorf("%v gives %v, want %v", status, got, want)
		}
	}
}

func TestMountCommand(t *testing.T) {
	const rest = ",mountport=2049,mountvers=3,nolock,noacl "
	for target, want := range map[Target]string{
		{Host: "head", Port: 2049, MountPort: 2049}:                                     "proto=tcp,port=2049,mountproto=tcp" + rest + "head:/",
		{RDMA: true, Host: "10.0.0.1", Port: 20049, MountHost: "head", MountPort: 2049}: "proto=rdma,port=20049,mountproto=tcp,mounthost=head" + rest + "10.0.0.1:/",
		{Host: "::1", Port: 2049, MountPort: 2049, Export: "bob's jobs"}:                "proto=tcp6,port=2049,mountproto=tcp6" + rest + `'[::1]:/bob'\''s jobs'`,
	} {
		if got, want := target.MountCommand("/mnt"), "mount -t nfs -o vers=3,"+want+" /mnt"; got != want {
			t.Errorf("\n got %s\nwant %s", got, want)
		}
	}
}

// FuzzMessages requires that whatever decodes can be encoded and decoded again.
func FuzzMessages(f *testing.F) {
	messages := []xdr.Message{
		&HandleArgs{}, &SetAttrArgs{}, &AccessArgs{}, &RangeArgs{}, &WriteArgs{}, &Where{}, &CreateArgs{}, &MkdirArgs{},
		&SymlinkArgs{}, &MknodArgs{Type: syscall.S_IFCHR}, &RenameArgs{}, &LinkArgs{}, &ReadDirArgs{}, &PathArgs{},
		&GetAttrResult{}, &WCCResult{}, &AccessResult{}, &ReadResult{}, &WriteResult{}, &CommitResult{}, &ReadLinkResult{},
		&LookupResult{}, &MakeResult{}, &RenameResult{}, &LinkResult{}, &ReadDirResult{Entries: make([]DirEntry, 2)},
		&FSStatResult{}, &FSInfoResult{}, &PathConfResult{}, &MountResult{}, &DumpResult{make([]Mount, 2)}, &ExportResult{make([]Export, 2)},
	}
	for i, m := range messages {
		f.Add(uint8(i), false, xdr.Append(nil, m))
	}
	f.Fuzz(func(t *testing.T, kind uint8, plus bool, data []byte) {
		decode := func(data []byte) (xdr.Message, error) {
			value := reflect.New(reflect.TypeOf(messages[int(kind)%len(messages)]).Elem())
			if field := value.Elem().FieldByName("Plus"); field.IsValid() {
				field.SetBool(plus)
			}
			m := value.Interface().(xdr.Message)
			return m, xdr.Decode(data, m)
		}
		first, err := decode(data)
		if err != nil {
			return
		}
		encoded := xdr.Append(nil, first)
		if second, err := decode(encoded); err != nil || string(xdr.Append(nil, second)) != string(encoded) {
			t.Errorf("%+v came back as %+v, %v", first, second, err)
		}
	})
}
