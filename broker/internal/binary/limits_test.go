package binary

import (
	"context"
	"errors"
	"testing"

	"golang.org/x/sync/semaphore"
)

func TestLargeRequestsCountForMore(t *testing.T) {
	for want, room := range map[error][2]int64{errConnOverloaded: {2, 3}, errNodeOverloaded: {3, 2}} {
		c := &conn{requests: semaphore.NewWeighted(room[0]), server: &Server{requests: semaphore.NewWeighted(room[1])}, requestWeight: 3}
		var got error
		c.runAsync(mayLookUp("t"), func(err error) { got = err }, func(context.Context) error { return nil })
		if !errors.Is(got, want) || !c.requests.TryAcquire(room[0]) {
			t.Errorf("got %v, want %v and the room given back", got, want)
		}
	}
}
