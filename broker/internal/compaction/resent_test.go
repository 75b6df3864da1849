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
		"p1 p2 p1 p2":       "p1 p2 p2",
		"p1 p2 p1":          "p1 p2 p1",
		"p1 x1 p1":          "p1 x1 p1",
		"p1 x1 p2 p1 p2":    "p1 x1 p2 p2",
		"p1 p2 x1 p1 p2":    "p1 p2 x1 p2",
		"p1 q1 r1 r1 p1 q1": "p1 q1 r1 q1",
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
				if e.Surviving == nil || e.Surviving[0]&2 != 0 {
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

func TestTheDuplicatesInABatchAreWritesOfTheirKeysAndNothingElse(t *testing.T) {
	t.Parallel()
	r := threeRegions(t)(t, 0)[0]
	r.append(r.copyOf("y", 1, batchOf("p", 0, write{"k", "1"}, write{"l", "1"}, write{"", "1"})))
	r.append(r.copyOf("y", 2, batchOf("x", 0, write{"k", "x"})))
	resend := batchOf("p", 0, write{"k", "1"}, write{"l", "1"}, write{"", "1"}, write{"", "new"})
	resend.DuplicateOf = []storage.OriginalRef{{Length: 3, OriginalCount: 3}}
	r.append(r.copyOf("z", 3, resend))
	for _, want := range []uint64{0b1001, 0b1011} {
		read, err := r.newView(100).Read(t.Context(), 2, 1, 1)
		must(t, err)
		if !slices.Equal(read[0].Surviving, []uint64{want}) {
			t.Errorf("a consumer gets the messages %b, want %b", read[0].Surviving, want)
		}
		_, err = run(t.Context(), "topic", r.log, r.end(), false, keysPerRound)
		must(t, err)
	}
}

func TestASubscriptionThatMovesEndsOnAResendThatWinsItsKey(t *testing.T) {
	t.Parallel()
	open, topics := threeRegions(t), 0
	sends := map[string]struct {
		region string
		stamp  int64
		value  string
	}{"original": {"x", 1, "p"}, "other": {"y", 2, "other"}, "resend": {"z", 3, "p"}}
	for _, log := range []string{"original other resend", "other resend original", "resend original other", "original resend other"} {
		// The consumer has had these in the region that it left, and ends on the last.
		for _, acked := range []string{"original other", "other resend", "original other resend"} {
			topics++
			r, state := open(t, topics)[0], &silent{}
			r.originals = map[string]int64{}
			cursor, err := r.log.NewReplicatedCursor(t.Context(), "moved", state)
			must(t, err)
			for _, name := range strings.Fields(log) {
				s := sends[name]
				r.append(r.copyOf(s.region, s.stamp, batchOf(s.value, 0, write{"k", s.value})))
			}
			table := map[string]string{}
			for _, name := range strings.Fields(acked) {
				state.acked.Add(storage.Origin{Region: sends[name].region, Incarnation: 1}, 1, 1)
				table["k"] = sends[name].value
			}
			cursor.ApplyRemoteAcks(state.acked)
			view := r.newView(100).For(cursor)
			cursor.SetReadCompacted(true)
			for index := cursor.NextUnacked(0); index < r.end(); index = cursor.NextUnacked(index + 1) {
				r.readTo(view, index, index+1, table)
			}
			if table["k"] != "p" {
				t.Errorf("with the log %q and the acks %q, it ends on %q", log, acked, table["k"])
			}
		}
	}
}
