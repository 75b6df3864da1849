package dedup

import (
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
		"with no key":          {java, "", nil, []int64{1, 3, 5, 6}, []int64{7}},
		"from another client":  {cpp, "k", nil, []int64{1, 3, 5, 6}, []int64{7}},
		"by default batching":  {java, "k", []int64{0, 2, 5}, nil, []int64{6, 7}},
	} {
		start := func() *run {
			r := attach(t, log, name, test.client)
			r.filter.javaClient = test.client.version == java.version
			return r
		}
		r := start()
		if test.batch != nil {
			r.send(test.batch...)
		}
		r.sendAlone(test.key, test.alone...)
		r.await()
		_, before := log.Bounds()
		for range 2 {
			r = start()
			r.sendAlone(test.key, 0, 1, 2, 3, 4, 5, 6, 7)
			r.await()
		}
		if got := storedFrom(t, log, before); !slices.Equal(got, test.want) {
			t.Errorf("%s: stored %v, want %v", name, got, test.want)
		}
	}
}
