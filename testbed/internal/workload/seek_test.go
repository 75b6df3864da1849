package workload

import (
	"testing"

	"github.com/geminga-mq/geminga/testbed/internal/judge"
)

func TestSoughtNeedsAMessageAfterASeekToANewOne(t *testing.T) {
	const since = 10
	// Both are read after since, and only one was sent after it.
	old := judge.Read{Message: judge.Message{Producer: "p", Number: 0}, At: since + 2}
	fresh := judge.Read{Message: judge.Message{Producer: "p", Number: 1}, At: since + 2}
	for _, c := range []struct {
		name  string
		seeks []judge.Seek
		want  bool
	}{
		{"no seek", nil, false},
		{"an old target", []judge.Seek{{Target: old, Reads: []judge.Read{old, fresh}}}, false},
		{"no message", []judge.Seek{{Target: fresh}}, false},
		{"a new target and a message", []judge.Seek{{Target: old}, {Target: fresh, Reads: []judge.Read{fresh}}}, true},
	} {
		w := Workload{seeks: c.seeks, producers: []*judge.Producer{{Name: "p", Sends: []judge.Send{{Sent: since - 1}, {Sent: since + 1}}}}}
		if err := w.Sought(since); (err == nil) != c.want {
			t.Errorf("with %s, Sought returned %v", c.name, err)
		}
	}
}
