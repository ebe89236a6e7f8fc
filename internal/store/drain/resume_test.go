package drain

import (
	"bytes"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/crfs/crfs/internal/testenv"
)

// gateway points the environment at a proxy of the real S3 server. A request goes
// on unless meddle, which may wrap the writer, returns nil.
func gateway(t *testing.T, meddle func(http.ResponseWriter, *http.Request) http.ResponseWriter) {
	behind, err := url.Parse(os.Getenv("AWS_ENDPOINT_URL_S3"))
	check(t, err)
	proxy := httputil.NewSingleHostReverseProxy(behind)
	proxy.ErrorLog = log.New(io.Discard, "", 0)
	front := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if w = meddle(w, r); w != nil {
			proxy.ServeHTTP(w, r)
		}
	}))
	t.Cleanup(front.Close)
	t.Setenv("AWS_ENDPOINT_URL_S3", front.URL)
}

func refuse(w http.ResponseWriter, r *http.Request, status int, code, message string) http.ResponseWriter {
	_, _ = io.Copy(io.Discard, r.Body)
	w.WriteHeader(status)
	_, _ = fmt.Fprintf(w, "<Error><Code>%s</Code><Message>%s</Message></Error>", code, message)
	return nil
}

// cutWriter ends its connection after so many bytes.
type cutWriter struct {
	http.ResponseWriter
	left int
}

func (w *cutWriter) Write(p []byte) (int, error) {
	if w.left -= len(p); w.left < 0 {
		return 0, io.ErrClosedPipe
	}
	return w.ResponseWriter.Write(p)
}

func testBehindGateway(t *testing.T, location func(*testing.T) string) {
	large := testenv.Bytes(1, 2*singlePartBytes+blockBytes+7)
	write := func(t *testing.T, s *sample, resume bool) error {
		source := s.source()
		source.Resume = resume
		return open(t, location(t)).Write(t.Context(), s.id, source) // as after a restart
	}
	uploads := func(t *testing.T) int {
		b := open(t, location(t)).target.(*bucket)
		found, err := b.uploadsBeneath(t.Context(), b.prefix)
		check(t, err)
		return len(found)
	}
	part := func(r *http.Request) string { return r.URL.Query().Get("partNumber") }

	t.Run("ObjectLock", func(t *testing.T) {
		gateway(t, func(w http.ResponseWriter, r *http.Request) http.ResponseWriter {
			if r.Method == http.MethodPut && r.Header.Get("Content-Md5") == "" {
				return refuse(w, r, http.StatusBadRequest, "InvalidRequest", "Content-MD5 OR x-amz-checksum- HTTP header is required for Put Part requests with Object Lock parameters")
			}
			return w
		})
		check(t, write(t, newSample().file("large", large).file("empty", nil), false))
	})

	t.Run("ThrottledAndCut", func(t *testing.T) {
		var throttled, begun, asked atomic.Int32
		gateway(t, func(w http.ResponseWriter, r *http.Request) http.ResponseWriter {
			switch {
			case part(r) == "3" && throttled.Add(1) <= 3:
				return refuse(w, r, http.StatusServiceUnavailable, "SlowDown", "Please reduce your request rate.")
			case r.Method == http.MethodPost && r.URL.Query().Has("uploads"):
				begun.Add(1)
			case r.Method == http.MethodGet && strings.HasSuffix(r.URL.Path, "/large"):
				asked.Add(1)
				return &cutWriter{w, 10 << 20}
			}
			return w
		})
		s := newSample().file("large", large)
		check(t, write(t, s, false))
		if begun.Load() != 1 || throttled.Load() != 4 || asked.Load() != 4 {
			t.Errorf("%d uploads, %d tries of the throttled part, and %d requests to read back", begun.Load(), throttled.Load(), asked.Load())
		}
		got := make([]byte, len(large))
		if check(t, open(t, location(t)).ReadAt(t.Context(), s.entries[1].Origin(s.id), got, 0)); !bytes.Equal(got, large) {
			t.Error("the file reads back wrong")
		}
	})

	// failLastPart refuses it, once the others have arrived, until the returned function is called.
	failLastPart := func(t *testing.T, mayList bool) (mend func(), resent *atomic.Int32) {
		var mended atomic.Bool
		var others sync.WaitGroup
		resent = new(atomic.Int32)
		others.Add(2)
		gateway(t, func(w http.ResponseWriter, r *http.Request) http.ResponseWriter {
			switch {
			case mended.Load() && part(r) != "":
				resent.Add(1)
			case mended.Load():
			case !mayList && r.Method == http.MethodGet && r.URL.Query().Has("uploads"):
				return refuse(w, r, http.StatusForbidden, "AccessDenied", "Access Denied")
			case part(r) == "3":
				others.Wait()
				return refuse(w, r, http.StatusInternalServerError, "InternalError", "try later")
			case part(r) != "":
				return answered{w, others.Done}
			}
			return w
		})
		return func() { mended.Store(true) }, resent
	}
	for name, c := range map[string]struct {
		mayList, withdrawn bool
		kept, resent       int
	}{"AnUploadResumes": {true, false, 1, 1}, "AWithdrawnUploadGoes": {true, true, 1, 0}, "AnUnlistedUploadIsNotKept": {false, false, 0, 3}} {
		t.Run(name, func(t *testing.T) {
			mend, resent := failLastPart(t, c.mayList)
			s := newSample().file("large", large)
			if write(t, s, false) == nil {
				t.Fatal("a part was refused, and the copy was made")
			}
			mend()
			kept := uploads(t)
			if c.withdrawn {
				check(t, open(t, location(t)).Delete(t.Context(), s.id))
			} else {
				check(t, write(t, s, true))
			}
			if left := uploads(t); kept != c.kept || int(resent.Load()) != c.resent || left != 0 {
				t.Errorf("%d uploads were kept, %d parts were sent afterwards, and %d uploads are left", kept, resent.Load(), left)
			}
		})
	}
}

// answered tells of the server's verdict.
type answered struct {
	http.ResponseWriter
	done func()
}

func (a answered) WriteHeader(status int) {
	a.ResponseWriter.WriteHeader(status)
	a.done()
}
