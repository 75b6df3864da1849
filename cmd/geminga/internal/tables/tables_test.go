package tables

import (
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/spf13/cobra"

	"github.com/geminga-mq/geminga/cmd/geminga/internal/cli"
	"github.com/geminga-mq/geminga/cmd/geminga/internal/nodeclient"
)

func TestAReadingThatEndsEarlyStillTellsOfTrimmedMessages(t *testing.T) {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		answer := `{"first":0,"end":10}`
		if r.FormValue("end") == "10" {
			answer = `{"first":9,"end":10,"next":10,"entries":[{"ledger":1,"entry":9}]}`
		}
		_, _ = io.WriteString(w, answer)
	}))
	defer server.Close()
	cmd, notices := new(cobra.Command), new(strings.Builder)
	region := Region{Node: nodeclient.NewAdmin(cmd), Progress: cli.NewProgress(notices)}
	if err := cmd.Flags().Set("url", server.URL); err != nil {
		t.Fatal(err)
	}
	read, err := region.Open(t.Context(), "acme/shop/orders")
	if err != nil {
		t.Fatal(err)
	}
	limit := errors.New("the query has its rows")
	if err := read(t.Context(), func(...any) error { return limit }); !errors.Is(err, limit) || !strings.Contains(notices.String(), "trimmed") {
		t.Errorf("the reading ends with %v, and the notices are %q", err, notices)
	}
}
