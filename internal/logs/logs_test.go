package logs

import (
	"bytes"
	"encoding/json"
	"fmt"
	"log"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc/grpclog"
)

type line struct {
	Level, Msg, Error, Topic, Retry string
	Repeats                         int
}

// output is written by timers too.
type output struct {
	mu sync.Mutex
	bytes.Buffer
}

func (o *output) Write(p []byte) (int, error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.Buffer.Write(p)
}

// take returns the lines since it last did.
func (o *output) take(t *testing.T) (all []line) {
	t.Helper()
	o.mu.Lock()
	defer o.mu.Unlock()
	for text := range strings.Lines(o.String()) {
		var l line
		if err := json.Unmarshal([]byte(text), &l); err != nil {
			t.Fatalf("%q: %v", text, err)
		}
		all = append(all, l)
	}
	o.Reset()
	return all
}

func TestALastingFaultCostsALineAMinuteAndLosesNoCount(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var out output
		logger, flush := New(&out, slog.LevelInfo, true)
		defer flush()
		const minutes, perMinute = 10, 600
		for i := range minutes * perMinute {
			logger.With("topic", fmt.Sprint(i)).Warn("cannot load", "retry", time.Second)
			time.Sleep(time.Minute / perMinute)
		}
		logger.Error("another fault")
		time.Sleep(2*interval + time.Second)

		written, told := out.take(t), 0
		for _, l := range written {
			told += max(l.Repeats, 1)
		}
		if len(written) > burst+minutes+2 || told != minutes*perMinute+1 || !slices.Contains(written, line{Level: "ERROR", Msg: "another fault"}) {
			t.Errorf("%d lines tell of %d: %v", len(written), told, written)
		}
		if !slices.ContainsFunc(written, func(l line) bool { return l.Topic == fmt.Sprint(minutes*perMinute-1) && l.Retry == "1s" }) {
			t.Errorf("the last is missing from %v", written)
		}

		logger.Warn("cannot load")
		if again := out.take(t); len(again) != 1 {
			t.Errorf("after a quiet spell, the fault's return wrote %v", again)
		}
	})
}

func TestWhatIsHeldBack(t *testing.T) {
	const times = 2 * maxMessages
	for name, c := range map[string]struct {
		level slog.Level
		write func(*slog.Logger, int)
		want  int
	}{
		"warnings":            {slog.LevelInfo, func(l *slog.Logger, _ int) { l.Warn("fault") }, burst + 1},
		"warnings that vary":  {slog.LevelInfo, func(l *slog.Logger, i int) { l.Warn(fmt.Sprint("fault ", i)) }, maxMessages + burst + 1},
		"no event":            {slog.LevelInfo, func(l *slog.Logger, _ int) { l.Info("deleted") }, times},
		"nothing under debug": {slog.LevelDebug, func(l *slog.Logger, _ int) { l.Warn("fault") }, times},
	} {
		var out output
		logger, flush := New(&out, c.level, true)
		for i := range times {
			c.write(logger, i)
		}
		flush()
		if len(out.take(t)) != c.want {
			t.Errorf("%s: want %d lines", name, c.want)
		}
	}
}

func TestLibrariesWriteStructuredLines(t *testing.T) {
	var out output
	logger, _ := New(&out, slog.LevelDebug, true)
	Capture(logger)
	log.Print("two\nlines")
	grpclog.Warning("a peer is down")
	grpclog.Error("a frame is bad")
	ForHTTP(logger).Print("http: TLS handshake error from 127.0.0.1:1: EOF")
	ForHTTP(logger).Print("http: TLS handshake error from 127.0.0.1:2: remote error: tls: bad certificate")
	ForHTTP(logger).Print("http: panic serving 127.0.0.1:3: EOF")
	var got []string
	for _, l := range out.take(t) {
		got = append(got, l.Level+" "+l.Msg)
	}
	if want := []string{
		"WARN a library reported a problem", "DEBUG gRPC reported a problem",
		"DEBUG an HTTP client hung up", "WARN an HTTP connection failed", "ERROR an HTTP request has panicked",
	}; !slices.Equal(got, want) {
		t.Errorf("got %q\nwant %q", got, want)
	}
}

func TestALineHasTheAttributesOfEachLoggerAboveIt(t *testing.T) {
	var out output
	logger, _ := New(&out, slog.LevelInfo, true)
	ofTopic := logger.With("topic", "orders")
	ofTopic.With("retry", "1s").Info("first")
	ofTopic.Debug("unwanted")
	ofTopic.Info("second")
	want := []line{{Level: "INFO", Msg: "first", Topic: "orders", Retry: "1s"}, {Level: "INFO", Msg: "second", Topic: "orders"}}
	if got := out.take(t); !slices.Equal(got, want) {
		t.Errorf("got %+v", got)
	}
}
