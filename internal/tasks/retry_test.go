package tasks

import (
	"context"
	"errors"
	"io"
	"testing"
	"time"

	"github.com/geminga-mq/geminga/internal/errcode"
)

func TestBackoffDoublesWithJitter(t *testing.T) {
	jittered, exact := Backoff{Min: time.Second, Max: 5 * time.Second}, Backoff{Min: time.Second, Max: 5 * time.Second, Exact: true}
	seen := map[time.Duration]bool{}
	for range 50 {
		for _, seconds := range []int{1, 2, 4, 5, 5} {
			want := time.Duration(seconds) * time.Second
			pause := jittered.Next()
			if pause < want/2 || pause > want {
				t.Fatalf("paused for %v, want between half and all of %v", pause, want)
			}
			seen[pause] = true
			if got := exact.Next(); got != want {
				t.Fatalf("the exact pause is %v, want %v", got, want)
			}
		}
		jittered.Reset()
		exact.Reset()
	}
	if len(seen) < 50 {
		t.Errorf("only %d pauses differ", len(seen))
	}
}

func TestRetryEndsAtARefusalOrWithTheLastError(t *testing.T) {
	outcomes := []error{io.EOF, errcode.Unavailable.Errorf("moving"), errcode.NotFound.Errorf("gone"), nil}
	err := Retry(t.Context(), Backoff{Min: time.Microsecond, Max: time.Microsecond}, func() (err error) {
		err, outcomes = outcomes[0], outcomes[1:]
		return err
	})
	if errcode.Of(err) != errcode.NotFound {
		t.Errorf("got %v, want the refusal", err)
	}
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	if err := Retry(ended, Backoff{Min: time.Hour, Max: time.Hour}, func() error { return io.EOF }); !errors.Is(err, io.EOF) {
		t.Errorf("got %v, want the work's own error", err)
	}
}
