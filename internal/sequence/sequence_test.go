package sequence

import (
	"reflect"
	"testing"

	"pgregory.net/rapid"

	"github.com/geminga-mq/geminga/internal/stored"
)

func TestASetHasWhatWasAddedFromItsHorizonOnAndNothingElse(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var s Set
		added, highest := map[int64]bool{}, int64(-1)
		for range rapid.IntRange(0, 30).Draw(t, "steps") {
			first := rapid.Int64Range(0, 90).Draw(t, "first")
			r := Range{first, first + rapid.Int64Range(0, 4).Draw(t, "more")}
			s.Add(r)
			s.Keep(rapid.IntRange(1, 20).Draw(t, "ranges"))
			for id := r.First; id <= r.Last; id++ {
				added[id], highest = true, max(highest, id)
			}
		}
		for id := range int64(100) {
			if has := s.Contains(id); has && !added[id] || !has && added[id] && id >= s.Horizon {
				t.Fatalf("%+v is wrong about %d", s, id)
			}
		}
		fields := stored.Read(s.Append(nil))
		if again, err := Read(&fields); err != nil || !reflect.DeepEqual(again, s) || s.Highest() != highest {
			t.Fatalf("%+v, whose highest id is %d, reads back as %+v: %v", s, highest, again, err)
		}
	})
}

func FuzzRead(f *testing.F) {
	f.Add(Of(0, 1, 7, 9).Append(nil))
	f.Fuzz(func(t *testing.T, data []byte) {
		fields := stored.Read(data)
		s, err := Read(&fields)
		if err != nil {
			return
		}
		var merged Set
		merged.Merge(&s)
		if !reflect.DeepEqual(merged.Ranges, s.Ranges) {
			t.Fatalf("read %v, which is not in the form %v", s.Ranges, merged.Ranges)
		}
	})
}
