package admin

import (
	"errors"
	"net/http"
	"slices"
	"strings"

	"github.com/geminga-mq/geminga/cluster"
)

// allowedWhenFull are the words in the routes of PUT and POST that add next to nothing to the metadata
// store: they let messages go, move work elsewhere, or only read.
var allowedWhenFull = []string{
	"skip", "skip_all", "expireMessages", "resetcursor", "clearBacklog", "unsubscribe", "retention", "compaction", "trim", "lostEntries",
	"terminate", "unload", "failover", "version", "compatibility",
}

// checkMetadataSpace refuses a call that adds to a metadata store which is full, or to a tenant's metadata that fills its memory.
// Our own routes are for mending a region, and pass.
func (a *api) checkMetadataSpace(r *request, route route) error {
	allowed := func(word string) bool { return slices.Contains(allowedWhenFull, word) }
	// A forwarded call is part of a request that was let in as a whole.
	if (route.method != put && route.method != post) || !strings.HasPrefix(route.pattern, "/admin/") || r.forwarded() ||
		slices.ContainsFunc(strings.Split(route.pattern, "/"), allowed) {
		return nil
	}
	if tenant := r.pathValues["tenant"]; tenant != "" {
		if err := a.MetadataMemory.CheckRoom(tenant); err != nil {
			return statusErrorf(http.StatusPreconditionFailed, "%v: delete namespaces, topics or schemas that it does not need", err)
		}
	}
	err := a.Node.Store().CheckRoom(r.ctx)
	if errors.Is(err, cluster.ErrFull) {
		return statusErrorf(http.StatusInsufficientStorage, "%v", err)
	}
	return err
}
