package storage

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/geminga-mq/geminga/cluster/regiontest"
)

const testLog = "tenant/namespace/persistent/topic"

// quickTiming makes housekeeping prompt, but leaves open ledgers open.
var quickTiming = timing{
	tick: 5 * time.Millisecond, ledgerIdle: time.Hour, ledgerAge: time.Hour, trimDelay: time.Hour, cursorIdle: time.Hour,
}

func startService(t *testing.T, opts Options, timing timing) *Service {
	t.Helper()
	if opts.Node == nil {
		opts.Node, opts.Dir = regiontest.Node(t), t.TempDir()
	}
	s, err := open(t.Context(), opts, timing)
	must(t, err)
	t.Cleanup(func() { must(t, s.Close()) })
	return s
}

type fataler interface {
	Helper()
	Fatal(...any)
	Fatalf(string, ...any)
}

func must(t fataler, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func openLog(t *testing.T, s *Service) *Log {
	t.Helper()
	l, err := s.OpenLog(t.Context(), testLog, LogOptions{Create: true})
	must(t, err)
	t.Cleanup(func() { crash(l) })
	return l
}

// crash drops a log as a dying process would: its ledgers stay open, and nothing more is saved.
func crash(l *Log) {
	l.records.mu.Lock()
	l.records.err = errors.New("crashed")
	l.records.mu.Unlock()
	l.mu.Lock()
	l.err = errClosed
	l.mu.Unlock()
	_ = l.Close(context.Background())
}

func message(n int64) Entry { return Entry{Count: 1, Data: fmt.Appendf(nil, "message %-100d", n)} }

// appendAll appends through one appender without waiting in between, and returns each outcome.
func appendAll(l *Log, entries ...Entry) []error {
	outcomes, appender := make(chan error, len(entries)), l.NewAppender()
	for _, e := range entries {
		appender.Append(e, func(_ Position, err error) { outcomes <- err })
	}
	errs := make([]error, len(entries))
	for i := range errs {
		errs[i] = <-outcomes
	}
	return errs
}

// fill appends messages numbered by their index.
func fill(t fataler, l *Log, count int64) {
	t.Helper()
	_, end := l.Bounds()
	var entries []Entry
	for n := range count {
		entries = append(entries, message(end+n))
	}
	must(t, cmp.Or(appendAll(l, entries...)...))
}

func readAll(t fataler, l *Log) (all []Entry) {
	t.Helper()
	for next, end := l.Bounds(); next < end; next = all[len(all)-1].Index + 1 {
		run, err := l.Read(context.Background(), next, 1000, 1<<20)
		must(t, err)
		all = append(all, run...)
	}
	return all
}

func syncCursor(t fataler, c *Cursor) {
	t.Helper()
	saved := make(chan error, 1)
	c.Sync(func(err error) { saved <- err })
	must(t, <-saved)
}

func newCursor(t *testing.T, l *Log, name string) *Cursor {
	t.Helper()
	c, err := l.NewCursor(t.Context(), name, 0, true)
	must(t, err)
	return c
}

func ledgersOf(t *testing.T, s *Service) []LedgerInfo {
	t.Helper()
	ledgers, err := s.Ledgers(t.Context())
	must(t, err)
	return ledgers
}

// housekeepNow does what the timer would, so that a test can assert that nothing was trimmed.
func housekeepNow(t *testing.T, l *Log) (first int64) {
	t.Helper()
	l.housekeeping.Lock()
	defer l.housekeeping.Unlock()
	must(t, l.snapshots.save(t.Context()))
	must(t, l.Trimmer.declareUnneeded(t.Context(), time.Now()))
	must(t, l.Trimmer.trim(t.Context(), time.Now()))
	first, _ = l.Bounds()
	return first
}
