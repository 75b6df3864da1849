package regioncmd

import (
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/geminga-mq/geminga/broker/adminapi"
	"github.com/geminga-mq/geminga/cmd/geminga/internal/nodeclient"
	"github.com/geminga-mq/geminga/internal/names"
)

func TestAFailoverWhoseNodeDiesSaysHowToGoOn(t *testing.T) {
	dying := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { panic(http.ErrAbortHandler) }))
	defer dying.Close()
	s := nodeclient.Client{URL: dying.URL, Timeout: time.Minute}
	for words, request := range map[string]adminapi.MoveRequest{
		"with --undo to call it off": {From: "a", To: "b"},
		"no --undo to call it off":   {Undo: true},
	} {
		err := failOver(t.Context(), &s, names.Namespace{Tenant: "t", Name: "n"}, request, false, io.Discard)
		if err == nil || !strings.Contains(err.Error(), words) {
			t.Errorf("got %v, want %q", err, words)
		}
	}
}
