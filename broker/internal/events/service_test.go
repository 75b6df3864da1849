package events

import (
	"context"
	"log/slog"
	"strings"
	"testing"

	"github.com/geminga-mq/geminga/cluster/regiontest"
	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/names"
)

// laggingHost has yet to hear of any namespace.
type laggingHost struct{ Host }

func (laggingHost) PolicyLog(context.Context, names.Namespace) (*PolicyLog, string, error) {
	return nil, "", errcode.NotFound.Errorf("no such namespace")
}

// A client that is told "not found" gives up, though this node knows that its namespace exists.
func TestAnotherNodesRefusalIsTemporary(t *testing.T) {
	t.Parallel()
	node := regiontest.Node(t)
	s, err := Start(t.Context(), node, nil, nil, slog.New(slog.DiscardHandler))
	check(t, err)
	defer s.Close()
	s.Serve(laggingHost{})
	_, err = s.send(t.Context(), node.Self().Name, rpcRequest{Namespace: orders.Namespace, Since: &stateRevision{}})
	if errcode.Of(err) != errcode.Unavailable || !strings.Contains(err.Error(), "no such namespace") {
		t.Errorf("got %v, with code %q", err, errcode.Of(err))
	}
}
