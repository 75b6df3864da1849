package nodeclient

import (
	"errors"
	"net/http"
	"strings"
	"testing"
)

func TestReasonKeepsOnlyTheServersWords(t *testing.T) {
	for _, text := range []string{"no: such", "server error: TopicNotFound: no: such", `Code: 404, Reason: {"reason":"no: such"}` + "\n"} {
		if got := ServerReason(errors.New(text)); got != "no: such" {
			t.Errorf("%s: got %q", text, got)
		}
	}
}

func TestARegionThatCannotServeSaysWhatToDo(t *testing.T) {
	for words, want := range map[string]string{
		"read the catalog: the region's metadata store is not answering: context deadline exceeded": "; start the nodes",
		"finding the owner of persistent://a/b/c: no broker that may serve namespace a/b is up":     "; see `geminga status`",
	} {
		got := refusalOf(http.StatusServiceUnavailable, []byte(`{"reason":"`+words+`"}`)).Error()
		if !strings.HasPrefix(got, words+want) {
			t.Errorf("got %q, want %q after the node's words", got, want)
		}
	}
}
