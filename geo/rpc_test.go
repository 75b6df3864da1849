package geo

import (
	"context"
	"errors"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/geminga-mq/geminga/cluster/regiontest"
)

func TestQuestionsAreRepeatedUntilAnswered(t *testing.T) {
	t.Parallel()
	a, b := startRegion(t, "a"), startRegion(t, "b")
	toB, _ := join(t, a, b)

	// The first question is lost, and only then does the node start to answer.
	b.Handle(rpcRequestService, func(Address, []byte) {
		b.Handle(rpcRequestService, b.rpc.receiveRequest)
		HandleRPC(b.Links, "shout", func(_ context.Context, word string) (string, error) {
			if word == "" {
				return "", errors.New("there is no word")
			}
			return strings.ToUpper(word), nil
		})
	})
	if got, err := Call[string](t.Context(), a.Links, Address{Region: "b"}, "shout", "hey"); got != "HEY" || err != nil {
		t.Errorf("got %q, %v", got, err)
	}
	if _, err := Call[string](t.Context(), b.Links, b.Self(), "shout", ""); err == nil || err.Error() != "there is no word" {
		t.Errorf("got %v, want the node's own error", err)
	}

	toB.cut.Store(true)
	regiontest.Eventually(t, "the cut is noticed", func() bool { return !a.Up("b") })
	if _, err := Call[string](t.Context(), a.Links, Address{Region: "b"}, "shout", "hey"); !errors.Is(err, ErrNoAnswer) {
		t.Errorf("got %v, want no answer", err)
	}
}

func TestALargeAnswerCrossesASlowLinkOnce(t *testing.T) {
	t.Parallel()
	a, b := startRegion(t, "a"), startRegion(t, "b")
	_, toA := join(t, a, b)
	toA.pace.Store(int64(16 * time.Millisecond))
	var asked atomic.Int32
	HandleRPC(b.Links, "large", func(context.Context, struct{}) ([]byte, error) { return noise(int(asked.Add(1)), 1<<20), nil })
	if got, err := Call[[]byte](t.Context(), a.Links, Address{Region: "b"}, "large", struct{}{}); err != nil || len(got) != 1<<20 || asked.Load() != 1 {
		t.Errorf("got %d bytes and %v, and the question was answered %d times", len(got), err, asked.Load())
	}
}
