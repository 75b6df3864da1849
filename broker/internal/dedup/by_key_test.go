package dedup

import (
	"fmt"
	"slices"
	"testing"

	"github.com/geminga-mq/geminga/internal/wire"
)

// sendAlone sends a message outside a batch, as Java does with a batch of one.
func (r *run) sendAlone(key string, ids ...int64) {
	for _, id := range ids {
		metadata := number(number([]byte{1<<3 | 2, 1, 'p'}, 2, id), 3, 1)
		if key != "" {
			metadata = append(append(metadata, 6<<3|2, byte(len(key))), key...)
		}
		r.sendBytes(wire.FromParts(metadata, []byte("value")), []int64{id})
	}
}

func TestTheRestOfAFlushByKeyMayBeResentOutsideBatches(t *testing.T) {
	log, _ := openLog(t)
	for name, test := range map[string]struct {
		client       client
		key          string
		batch, alone []int64 // what is stored before it dies
		want         []int64 // of the ids 0 to 7, sent again
	}{
		"after a batch":        {javaByKey, "k", []int64{0, 2, 5}, nil, []int64{1, 3, 4, 6, 7}},
		"after batches of one": {javaByKey, "k", nil, []int64{1, 3, 5, 6}, []int64{0, 2, 4, 7}},
		"with no key":          {javaByKey, "", []int64{0, 2, 5}, nil, []int64{1, 3, 4, 6, 7}},
		"from another client":  {cppByKey, "k", []int64{0, 2, 5}, nil, []int64{1, 3, 4, 6, 7}},
		"below what is known":  {java, "", nil, []int64{1, 3, 5, 6}, []int64{2, 4, 7}},
		"by default batching":  {java, "k", []int64{0, 2, 5}, nil, []int64{6, 7}},
	} {
		r := attach(t, log, name, test.client)
		if test.batch != nil {
			r.send(test.batch...)
		}
		r.sendAlone(test.key, test.alone...)
		r.await()
		_, before := log.Bounds()
		for range 2 {
			r = attach(t, log, name, test.client)
			r.sendAlone(test.key, 0, 1, 2, 3, 4, 5, 6, 7)
			r.await()
		}
		if got := storedFrom(t, log, before); !slices.Equal(got, test.want) {
			t.Errorf("%s: stored %v, want %v", name, got, test.want)
		}
	}
}

func TestAMessageThatFollowsOnDoesNotHideTheRestOfAFlushByKey(t *testing.T) {
	log, _ := openLog(t)
	r := attach(t, log, "p", javaByKey)
	r.send(0, 2, 4, 6)
	r.await()
	r = attach(t, log, "p", javaByKey)
	r.sendAlone("k", 7)
	r.await()
	r.send(1, 2, 3, 5, 8)
	r.await()
	if got := storedFrom(t, log, 1); !slices.Equal(got, []int64{7, 1, 3, 5, 8}) {
		t.Errorf("stored %v", got)
	}
}

func TestABatchThatADelayedMessageOvertookIsStoredAfterAReconnect(t *testing.T) {
	log, _ := openLog(t)
	for _, overtaken := range [][]int64{{20}, {20, 21}} {
		name, delayed := fmt.Sprint(overtaken), 20+int64(len(overtaken))
		r := attach(t, log, name, goDefault)
		for id := int64(0); id < 20; id += 2 {
			r.send(id, id+1)
		}
		const deliverAt = 19
		metadata := number(number(number([]byte{1<<3 | 2, 1, 'p'}, 2, delayed), 3, 1), deliverAt, 1)
		r.sendBytes(wire.FromParts(metadata, nil), []int64{delayed})
		r.await()
		_, before := log.Bounds()
		for range 2 {
			r = attach(t, log, name, goDefault)
			for id := range int64(19) {
				r.send(id, id+1)
			}
			r.send(overtaken...)
			r.await()
		}
		if got := storedFrom(t, log, before); !slices.Equal(got, overtaken) {
			t.Errorf("stored %v, want %v", got, overtaken)
		}
	}
}

func TestABatchByKeyThatSeemedToFollowOnIsNotForgotten(t *testing.T) {
	log, _ := openLog(t)
	// With no wait between them, the batch with the gap is still being written when the gap is filled.
	batches := [][]int64{{0, 1, 2}, {3, 4}, {5, 6}, {7}, {8, 10}, {9}, {11, 12}, {13}, {14, 15}, {16}}
	for range 2 {
		r := attach(t, log, "p", goByKey)
		for _, ids := range batches {
			r.send(ids...)
		}
		r.await()
	}
	if got := storedFrom(t, log, 0); !slices.Equal(got, slices.Concat(batches...)) {
		t.Errorf("stored %v", got)
	}
}
