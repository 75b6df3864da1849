package progress

import (
	"testing"

	"github.com/geminga-mq/geminga/internal/fuzztest"
	"github.com/geminga-mq/geminga/internal/hlc"
	"github.com/geminga-mq/geminga/storage"
)

func FuzzState(f *testing.F) {
	origin := storage.Origin{Region: "eu", Incarnation: 7}
	numbers := storage.SequencesThrough(storage.MarkOf(origin, 3))
	numbers.Add(origin, 9, 99)
	numbers.AddPart(origin, 5, []uint64{6})
	stamp := hlc.Stamp{Millis: 1, Region: "eu"}
	f.Add((&State{Acks: numbers}).Append(nil))
	f.Add((&State{Epoch: Epoch{stamp, Unsubscribed}, Full: true, Acks: numbers, Start: numbers, Created: stamp, EndedBy: origin}).Append(nil))
	f.Add((&Response{UpdateID: 1, Outcome: Refused, Refusal: "no", Passed: storage.MarkOf(origin, 3), Peers: []string{"us"}}).Append(nil))
	f.Fuzz(func(t *testing.T, data []byte) {
		fuzztest.RoundTrip(t, data, DecodeResponse, func(r Response) []byte { return r.Append(nil) })
		state, ok := fuzztest.Decode(t, data, Decode)
		if !ok {
			return
		}
		again, err := Decode(state.Append(nil))
		if err != nil || again.Epoch != state.Epoch || !again.Acks.Beyond(state.Acks).Empty() || !state.Acks.Beyond(again.Acks).Empty() {
			t.Fatalf("it is not the same once written: %v", err)
		}
		// What a peer says must leave a subscription that can be saved and loaded.
		everything := func(string, storage.Origin) bool { return true }
		s := New("us", 1, everything)
		s.Receive("eu", &State{Full: true, Acks: storage.SequencesThrough(storage.MarkOf(origin, 4))})
		s.Receive("eu", state)
		if err := New("us", 1, everything).Restore(s.Encode(true)); err != nil {
			t.Fatal(err)
		}
	})
}
