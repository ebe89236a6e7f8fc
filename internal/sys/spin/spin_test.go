package spin

import "testing"

func TestSkipsWaitsThatNeverPay(t *testing.T) {
	const waits = 1000
	var s Spinner
	polled := 0
	for range waits {
		asked := false
		if s.Until(func() bool { asked = true; return false }) {
			t.Fatal("found what never came")
		}
		if asked {
			polled++
		}
	}
	if polled < waits/(maxSkips+1) || polled > waits/maxSkips+8 {
		t.Errorf("polled in %d of %d hopeless waits", polled, waits)
	}

	for skipped := 0; !s.Until(func() bool { return true }); skipped++ {
		if skipped > maxSkips {
			t.Fatal("polling never resumes")
		}
	}
	if !s.Until(func() bool { return true }) {
		t.Error("a wait was skipped after a success")
	}
}
