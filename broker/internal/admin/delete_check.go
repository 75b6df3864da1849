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

// Before a delete without force, the other regions that it concerns are asked whether they still use what
// is to go. One that is cut off does not hold the delete up: it keeps whatever the delete had not seen.
const (
	deleteCheckSubject = "delete-objection"
	deleteCheckTimeout = 15 * time.Second // outlasts a takeover there
)

// deleteCheckRequest is a delete that a region is about to make.
type deleteCheckRequest struct {
	Namespace     names.Namespace `json:"namespace"`
	Topic         string          `json:"topic,omitempty"` // within the namespace; if empty, the namespace is to go
	NonPersistent bool            `json:"nonPersistent,omitempty"`
}

// checkPeersAllowDelete refuses with a status if any of the regions objects.
func (a *api) checkPeersAllowDelete(r *request, regions []string, p deleteCheckRequest, status int) error {
	if r.forwarded() {
		return nil // the node that took the call has asked
	}
	ctx, cancel := context.WithTimeout(r.ctx, deleteCheckTimeout)
	defer cancel()
	return forEach(regions, func(region string) error {
		objection, err := geo.Call[string](ctx, a.Links, geo.Address{Region: region}, deleteCheckSubject, p)
		switch {
		case errors.Is(err, geo.ErrNoAnswer) && !a.Links.Up(region):
		case err != nil:
			return statusErrorf(http.StatusServiceUnavailable, "region %s cannot tell whether it uses this: %v: try again, or use force=true", region, err)
		case objection != "":
			return statusErrorf(status, "in region %s, %s, or use force=true", region, objection)
		}
		return nil
	})
}

// handleDeleteCheck returns why this region does not want a delete, if it does not.
func (a *api) handleDeleteCheck(ctx context.Context, p deleteCheckRequest) (string, error) {
	if err := a.Catalog.Refresh(ctx); err != nil {
		return "", err
	}
	if p.Topic == "" {
		return a.reasonToKeepNamespace(ctx, p.Namespace)
	}
	name := names.Topic{Persistent: !p.NonPersistent, Namespace: p.Namespace, Local: p.Topic}
	r := &request{ctx: ctx, caller: auth.Identity{Superuser: true}}
	objections, err := mapConcurrently(append(partitionsOf(name, a.Catalog.Partitions(name)), name), func(name names.Topic) (string, error) {
		// Asking for the stats of a partition would make its log.
		if living, err := a.Topics.HasLiveLog(ctx, name); !living {
			return "", err
		}
		stats, err := a.stats(r, name)
		if clients := clientsOf(stats); clients > 0 {
			return fmt.Sprintf("topic %s has %d producers and consumers: close them", name, clients), nil
		}
		// It has gone meanwhile, or is not served here.
		return "", ignoreStatus(http.StatusNotFound, ignoreStatus(http.StatusMethodNotAllowed, err))
	})
	for _, objection := range objections {
		if objection != "" {
			return objection, nil
		}
	}
	return "", err
}

func (a *api) reasonToKeepNamespace(ctx context.Context, namespace names.Namespace) (string, error) {
	topics, err := a.Topics.List(ctx, namespace)
	if err != nil {
		return "", err
	}
	for _, name := range topics {
		if living, err := a.Topics.HasLiveLog(ctx, name); err != nil {
			return "", err
		} else if living {
			return fmt.Sprintf("namespace %s still has topics, such as %s: delete them there first", namespace, name), nil
		}
	}
	return "", nil
}
