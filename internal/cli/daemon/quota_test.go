package daemon

import (
	"reflect"
	"strings"
	"testing"

	"github.com/crfs/crfs/persist"
)

func TestListedQuotasDepartFromTheDefaults(t *testing.T) {
	const text = sampleFile + `user_quota = { bytes = "1K", files = 1_000 }
[export.users]
root = { bytes = "4K" }
41002 = { bytes = 0, files = 0 }
[export.groups]
7 = { files = 5 }
`
	config, err := load(t, t.TempDir(), text)
	if err != nil {
		t.Fatal(err)
	}
	want := persist.Quotas{
		User:   persist.Amount{Bytes: 1024, Files: 1000},
		Users:  map[uint32]persist.Amount{0: {Bytes: 4096, Files: 1000}, 41002: {}},
		Groups: map[uint32]persist.Amount{7: {Files: 5}},
	}
	if got, err := config.Exports[0].quotas(); err != nil || !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v, %v", got, err)
	}
	for _, c := range []struct{ right, wrong, want string }{
		{"41002", "no-such-user", `knows no user "no-such-user"`},
		{"41002", "0", "are the same user"},
		{"files = 5", "files = -5", "cannot be negative"},
		{"files = 5", "file = 5", "there is no key"},
	} {
		if _, err := load(t, t.TempDir(), strings.Replace(text, c.right, c.wrong, 1)); err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("%s gave %v", c.wrong, err)
		}
	}
}
