package regioncmd

import (
	"encoding/json"
	"strings"
	"testing"

	"github.com/geminga-mq/geminga/broker/adminapi"
	"github.com/geminga-mq/geminga/storage"
)

func TestStatusShowsWhatIsNotKnownAsSuch(t *testing.T) {
	st := status{Status: adminapi.Status{
		Nodes: []adminapi.Node{
			{Name: "a-1", Alive: true, Broker: true, Bookie: true, BookieInfo: storage.BookieInfo{Draining: true}}, {Name: "a-2", Bookie: true},
		},
		LedgersUnknown: true, Problems: []string{"node a-2 is down", "c is 1m1s behind"},
	}}
	if err := json.Unmarshal([]byte(`[
		{"name": "a", "state": "local", "topics": 2, "onlyHere": {"backlogMessages": null}},
		{"name": "b", "state": "down", "problem": "no answer", "topics": 2, "backlog": 7},
		{"name": "c", "state": "up", "roundTripMillis": 80, "topics": 1, "backlogMessages": 30, "backlogBytes": 1536, "oldestAgeMillis": 61000, "incomingBacklog": 0},
		{"name": "d", "state": "down", "retired": true}
	]`), &st.Regions); err != nil {
		t.Fatal(err)
	}
	var out strings.Builder
	st.print(&out)
	shown := strings.Join(strings.Fields(out.String()), " ")
	for _, want := range []string{
		"1 of 2 nodes up", "yet: ? messages", "b down ? 2 ? ? ? 0 ? 0", "c up 80.0 ms 1 30 1.5 KiB 1m1s 0 0 0", "d retired",
		"a-1 up, draining broker,bookie 0% 0% 0 0 ? a-2 down bookie ? ? ? ? ?", "Problems: node a-2 is down c is 1m1s behind",
	} {
		if !strings.Contains(shown, want) {
			t.Errorf("%q is not in:\n%s", want, &out)
		}
	}
}
