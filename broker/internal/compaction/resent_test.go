package compaction

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/geminga-mq/geminga/internal/batch"
	"github.com/geminga-mq/geminga/storage"
)

func TestAResendIsDeliveredAgainOnlyToTakeItsKeyBack(t *testing.T) {
	t.Parallel()
	open, topics := threeRegions(t), 0
	// Each word is a message: its producer's name and its sequence id. The second of two alike is a resend.
	for log, want := range map[string]string{
		"p1 p1":             "p1",
		"p1 p2 p1 p2":       "p1 p2",
		"p1 x1 p1":          "p1 x1 p1",
		"p1 x1 p2 p1 p2":    "p1 x1 p2",
		"p1 p2 x1 p1 p2":    "p1 p2 x1 p1 p2",
		"p1 q1 r1 r1 p1 q1": "p1 q1 r1 p1 q1",
	} {
		topics++
		r := open(t, topics)[0]
		r.originals = map[string]int64{}
		for i, word := range strings.Fields(log) {
			r.append(r.copyOf("z", int64(1+i), batchOf(word[:1], int(word[1]-'0'), write{"k", word}, write{"", word})))
		}
		for _, maxKeys := range []int{1, 100} {
			var got, keyless []string
			for e, err := range entries(t.Context(), r.newView(maxKeys), 0, r.end()) {
				must(t, err)
				if e.Kind != storage.Message {
					continue
				}
				h, _ := batch.ReadHeader(e.Data)
				got = append(got, fmt.Sprintf("%s%d", h.Producer, h.Sequence))
				if e.Surviving == nil || hasBit(e.Surviving, 1) {
					keyless = append(keyless, got[len(got)-1])
				}
			}
			slices.Sort(keyless)
			if strings.Join(got, " ") != want || !slices.Equal(keyless, slices.Compact(slices.Sorted(slices.Values(got)))) {
				t.Errorf("of %q, got %q with the keyless messages of %q, want %q", log, got, keyless, want)
			}
		}
	}
}
