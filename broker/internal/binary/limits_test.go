package binary

import (
	"context"
	"errors"
	"testing"

	"golang.org/x/sync/semaphore"
)

func TestLargeRequestsCountForMore(t *testing.T) {
	for want, room := range map[error][2]int64{errConnOverloaded: {2, 3}, errNodeOverloaded: {3, 2}} {
		r := &requestRunner{ofConn: semaphore.NewWeighted(room[0]), ofNode: semaphore.NewWeighted(room[1]), weight: 3}
		var got error
		r.run(mayLookUp("t"), func(err error) { got = err }, func(context.Context) error { return nil })
		if !errors.Is(got, want) || !r.ofConn.TryAcquire(room[0]) {
			t.Errorf("got %v, want %v and the room given back", got, want)
		}
	}
}
