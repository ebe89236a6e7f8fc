package cmdline

import (
	"context"
	"fmt"
	"hash/maphash"
	"log/slog"
	"sync"
	"time"
)

const (
	summaryInterval = time.Minute
	// maxRepeats bounds the different records that are being counted. Past it,
	// new ones are logged every time.
	maxRepeats = 1024
)

var repeatSeed = maphash.MakeSeed()

// repeatsKey finds a program's repeats in its context.
type repeatsKey struct{}

// summariser logs a warning or an error once, and then at intervals how often it
// has come again. After an interval without it, it is news again.
type summariser struct {
	slog.Handler
	scope   string // the attributes and groups that Handler adds
	repeats *repeats
}

type repeats struct {
	mu     sync.Mutex
	byHash map[uint64]*repeat
	closed bool
}

type repeat struct {
	handler slog.Handler
	record  slog.Record
	count   int // since it was last logged
	timer   *time.Timer
}

func (s summariser) WithAttrs(attrs []slog.Attr) slog.Handler {
	scope := s.scope
	for _, attr := range attrs {
		scope += identify(attr)
	}
	return summariser{s.Handler.WithAttrs(attrs), scope, s.repeats}
}

func (s summariser) WithGroup(name string) slog.Handler {
	return summariser{s.Handler.WithGroup(name), fmt.Sprintf("%s%q.", s.scope, name), s.repeats}
}

func identify(attr slog.Attr) string { return fmt.Sprintf("%q=%q", attr.Key, attr.Value.Resolve()) }

func (s summariser) Handle(ctx context.Context, record slog.Record) error {
	if record.Level >= slog.LevelWarn {
		text := fmt.Sprintf("%d%q%s", record.Level, record.Message, s.scope)
		for attr := range record.Attrs {
			text += identify(attr)
		}
		if s.repeats.countRepeat(maphash.String(repeatSeed, text), s.Handler, record) {
			return nil
		}
	}
	return s.Handler.Handle(ctx, record)
}

// countRepeat reports whether a record is a repeat, which it has counted.
func (r *repeats) countRepeat(hash uint64, handler slog.Handler, record slog.Record) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	if known := r.byHash[hash]; known != nil {
		known.count++
		known.record.Time = record.Time
		return true
	}
	if r.closed || len(r.byHash) == maxRepeats {
		return false
	}
	if r.byHash == nil {
		r.byHash = map[uint64]*repeat{}
	}
	first := &repeat{handler: handler, record: record.Clone()}
	r.byHash[hash] = first
	first.timer = time.AfterFunc(summaryInterval, func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		if first.summarise() {
			first.timer.Reset(summaryInterval)
		} else {
			delete(r.byHash, hash)
		}
	})
	return false
}

// summarise logs the count, if there is one.
func (r *repeat) summarise() bool {
	if r.count == 0 {
		return false
	}
	summary := r.record.Clone()
	summary.Add("repeated", r.count, "last", summary.Time)
	summary.Time, r.count = time.Now(), 0
	_ = r.handler.Handle(context.Background(), summary) // as in slog, a log that fails has nowhere to say so
	return true
}

// close logs what has been counted. Nothing is held back after it.
func (r *repeats) close() {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, known := range r.byHash {
		known.timer.Stop()
		known.summarise()
	}
	r.byHash, r.closed = nil, true
}
