package size

import "testing"

func TestParse(t *testing.T) {
	for text, want := range map[string]Bytes{
		"0": 0, "4096": 4096, "12b": 12, "010k": 10 << 10, "16G": 16 << 30, "16GiB": 16 << 30, "16gb": 16 << 30,
		" 16 Gi ": 16 << 30, "1.5T": 3 << 39, "0.1K": 102, "8191P": 8191 << 50,
	} {
		if got, err := Parse(text); got != want || err != nil {
			t.Errorf("Parse(%q) = %d, %v; want %d", text, got, err, want)
		}
	}
	for _, text := range []string{"", "G", "-1G", "1,5T", "1.5", "16GG", "16X", "1e3", "8192P", "16ib"} {
		if got, err := Parse(text); err == nil {
			t.Errorf("Parse(%q) = %d; want an error", text, got)
		}
	}
}

func TestString(t *testing.T) {
	for bytes, want := range map[Bytes]string{0: "0 B", 1023: "1023 B", 2 << 20: "2 MiB", 3 << 39: "1.5 TiB"} {
		if got := bytes.String(); got != want {
			t.Errorf("%d prints as %q; want %q", bytes, got, want)
		}
		if back, err := Parse(want); back != bytes || err != nil {
			t.Errorf("Parse(%q) = %d, %v; want %d", want, back, err, bytes)
		}
	}
}
