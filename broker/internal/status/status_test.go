package status

import (
	"encoding/json"
	"slices"
	"testing"
	"time"

	"github.com/geminga-mq/geminga/storage"
)

func TestWhatIsWrong(t *testing.T) {
	var s Report
	if err := json.Unmarshal([]byte(`{
		"nodes": [{"name": "a-1", "alive": true}, {"name": "a-2"}, {"name": "a-3", "alive": true}],
		"regions": [
			{"name": "a", "state": "local"},
			{"name": "b", "state": "down", "problem": "no answer", "backlog": 7},
			{"name": "c", "state": "up", "oldestAgeMillis": 61400, "acksAgeMillis": 60000},
			{"name": "d", "state": "down", "retired": true},
			{"name": "e", "state": "up", "topicsWaiting": 2, "waiting": "its disk is full"}
		],
		"farLinks": [
			{"from": "c", "to": "b", "problem": "no answer"}, {"from": "c", "to": "d"},
			{"from": "c", "to": "e", "problem": "refused"}, {"from": "e", "to": "c", "up": true}
		]}`), &s); err != nil {
		t.Fatal(err)
	}
	s.copies = storage.Shortfall{Degraded: 1, Incomplete: map[string]int{"a-1": 4}, Silent: []string{"a-2", "a-3"}}
	s.evaluate(time.Minute)
	want := []string{
		"node a-2 is down", "a copy of 1 ledger is on a node that is down or was emptied; stop no other node",
		"node a-1 lacks entries of 4 ledgers; if that lasts, run `geminga ledgers verify`", "node a-3 does not say which copies it has",
		"the link to b is down: no answer", "c is 1m1s behind", "2 streams wait to e: its disk is full",
		"the link from c to e is down: refused",
	}
	if s.Healthy || !slices.Equal(s.Problems, want) {
		t.Errorf("got %q", s.Problems)
	}
}
