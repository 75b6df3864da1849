package admin

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"time"

	"github.com/geminga-mq/geminga/geo"
	"github.com/geminga-mq/geminga/internal/auth"
	"github.com/geminga-mq/geminga/internal/names"
)

// Before a delete without force, the other affected regions are asked whether they still use the topic or namespace. A
// region that is cut off does not block the delete: it later keeps whatever the deleting region had not seen.
const (
	deleteCheckSubject = "delete-objection"
	deleteCheckTimeout = 15 * time.Second // outlasts a takeover there
)

// deleteCheckRequest describes a delete that a region is about to make.
type deleteCheckRequest struct {
	Namespace     names.Namespace `json:"namespace"`
	Topic         string          `json:"topic,omitempty"` // within the namespace; if empty, the whole namespace is to be deleted
	NonPersistent bool            `json:"nonPersistent,omitempty"`
}

// checkPeersAllowDelete returns an error with the given status if any of the regions still uses what is to be deleted.
func (a *api) checkPeersAllowDelete(r *request, regions []string, check deleteCheckRequest, status int) error {
	if r.forwarded() {
		return nil // the node that took the call has asked
	}
	ctx, cancel := context.WithTimeout(r.ctx, deleteCheckTimeout)
	defer cancel()
	return forEach(regions, func(region string) error {
		reason, err := geo.Call[string](ctx, a.Links, geo.Address{Region: region}, deleteCheckSubject, check)
		switch {
		case errors.Is(err, geo.ErrNoAnswer) && !a.Links.Up(region):
		case err != nil:
			return statusErrorf(http.StatusServiceUnavailable, "region %s cannot tell whether it uses this: %v: try again, or use force=true", region, err)
		case reason != "":
			return statusErrorf(status, "in region %s, %s, or use force=true", region, reason)
		}
		return nil
	})
}

// handleDeleteCheck returns this region's reason to refuse a delete, or "" if it has none.
func (a *api) handleDeleteCheck(ctx context.Context, check deleteCheckRequest) (string, error) {
	if err := a.Catalog.Refresh(ctx); err != nil {
		return "", err
	}
	if check.Topic == "" {
		return a.reasonToKeepNamespace(ctx, check.Namespace)
	}
	name := names.Topic{Persistent: !check.NonPersistent, Namespace: check.Namespace, Local: check.Topic}
	r := &request{ctx: ctx, caller: auth.Identity{Superuser: true}}
	reasons, err := mapConcurrently(append(partitionsOf(name, a.Catalog.Partitions.Count(name)), name), func(name names.Topic) (string, error) {
		// Asking for the stats of a partition would make its log.
		if living, err := a.Directory.HasLiveLog(ctx, name); !living {
			return "", err
		}
		stats, err := a.stats(r, name)
		if clients := clientsOf(stats); clients > 0 {
			return fmt.Sprintf("topic %s has %d producers and consumers: close them", name, clients), nil
		}
		// It has gone meanwhile, or is not served here.
		return "", ignoreStatus(http.StatusNotFound, ignoreStatus(http.StatusMethodNotAllowed, err))
	})
	for _, reason := range reasons {
		if reason != "" {
			return reason, nil
		}
	}
	return "", err
}

func (a *api) reasonToKeepNamespace(ctx context.Context, namespace names.Namespace) (string, error) {
	topics, err := a.Directory.List(ctx, namespace)
	if err != nil {
		return "", err
	}
	for _, name := range topics {
		if living, err := a.Directory.HasLiveLog(ctx, name); err != nil {
			return "", err
		} else if living {
			return fmt.Sprintf("namespace %s still has topics, such as %s: delete them there first", namespace, name), nil
		}
	}
	return "", nil
}
