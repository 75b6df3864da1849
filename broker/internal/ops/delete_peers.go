package ops

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/geminga-mq/geminga/broker/internal/adminrpc"
	"github.com/geminga-mq/geminga/geo"
	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/policy"
)

// Before a delete without force, the other affected regions are asked whether they still use the topic or namespace. A
// region that is cut off does not block the delete: it later keeps whatever the deleting region had not seen.
const (
	deleteCheckSubject = "delete-objection"
	deleteCheckTimeout = 15 * time.Second // outlasts a takeover there
)

// deleteCheck describes a delete that a region is about to make.
type deleteCheck struct {
	Namespace     names.Namespace `json:"namespace"`
	Topic         string          `json:"topic,omitempty"` // within the namespace; if empty, the whole namespace is to be deleted
	NonPersistent bool            `json:"nonPersistent,omitempty"`
}

// ServePeers answers what other regions ask before and after their own deletes, until the links close.
func (o *Deletes) ServePeers() {
	o.probe.listen()
	geo.HandleRPC(o.links, deleteCheckSubject, o.reasonToKeep)
}

// checkPeers returns an error with the code inUse if any of the regions still uses the topic, or if that has no local
// name, its namespace.
func (o *Deletes) checkPeers(ctx context.Context, caller adminrpc.Caller, regions []string, name names.Topic, inUse errcode.Code) error {
	if caller.Forwarded {
		return nil // the node that took the call has asked
	}
	ctx, cancel := context.WithTimeout(ctx, deleteCheckTimeout)
	defer cancel()
	return tasks.All(regions, func(region string) error {
		reason, err := geo.Call[string](ctx, o.links, geo.Address{Region: region}, deleteCheckSubject, deleteCheck{name.Namespace, name.Local, !name.Persistent})
		switch {
		case errors.Is(err, geo.ErrNoAnswer) && !o.links.Up(region):
		case err != nil:
			return fmt.Errorf("region %s cannot tell whether it uses this: %v: try again, or use force=true", region, err)
		case reason != "":
			return inUse.Errorf("in region %s, %s, or use force=true", region, reason)
		}
		return nil
	})
}

// reasonToKeep returns this region's reason to refuse a delete, or "" if it has none.
func (o *Deletes) reasonToKeep(ctx context.Context, check deleteCheck) (string, error) {
	if err := o.catalog.Refresh(ctx); err != nil {
		return "", err
	}
	if check.Topic == "" {
		return o.reasonToKeepNamespace(ctx, check.Namespace)
	}
	name := names.Topic{Persistent: !check.NonPersistent, Namespace: check.Namespace, Local: check.Topic}
	logs := slices.Compact(append(Topic{name, o.catalog.Partitions.Count(name)}.Logs(), name))
	reasons, err := tasks.Map(logs, func(name names.Topic) (string, error) {
		// Asking for the stats of a partition would make its log.
		if living, err := o.directory.HasLiveLog(ctx, name); !living {
			return "", err
		}
		found, err := o.reader.Stats(ctx, adminrpc.Caller{}, name)
		if clients := clientsOf(found); clients > 0 {
			return fmt.Sprintf("topic %s has %d producers and consumers: close them", name, clients), nil
		}
		// It has gone meanwhile, or is not served here.
		return "", errcode.Ignore(errcode.NotFound, errcode.Ignore(errcode.NotAllowed, err))
	})
	if reason := cmp.Or(reasons...); reason != "" {
		return reason, nil
	}
	return "", err
}

func (o *Deletes) reasonToKeepNamespace(ctx context.Context, namespace names.Namespace) (string, error) {
	topics, err := o.directory.List(ctx, namespace)
	if err != nil {
		return "", err
	}
	for _, name := range topics {
		if living, err := o.directory.HasLiveLog(ctx, name); err != nil {
			return "", err
		} else if living {
			return fmt.Sprintf("namespace %s still has topics, such as %s: delete them there first", namespace, name), nil
		}
	}
	return "", nil
}

const (
	probeService = "catalog-ask"
	heldService  = "catalog-held"

	probeInterval = 50 * time.Millisecond
	probeTimeout  = 2 * time.Second
)

// catalogProbe finds out whether other regions' catalogs have some records, by sending them those records. A region
// sends them back if it has them all, and otherwise stays silent.
type catalogProbe struct {
	links   *geo.Links
	catalog *policy.Catalog

	mu   sync.Mutex
	open map[*probeRound]struct{}
}

type probeRound struct {
	records []byte
	pending []string // the regions that have not answered; guarded by catalogProbe.mu
}

func (p *catalogProbe) listen() {
	p.links.Handle(probeService, func(from geo.Address, records []byte) {
		if p.catalog.HasRecords(records) {
			p.links.Send(from, heldService, records)
		}
	})
	p.links.Handle(heldService, func(from geo.Address, records []byte) {
		p.mu.Lock()
		defer p.mu.Unlock()
		for round := range p.open {
			if bytes.Equal(round.records, records) {
				round.pending = slices.DeleteFunc(round.pending, func(region string) bool { return region == from.Region })
			}
		}
	})
}

// await probes other regions for the records of a topic, its namespace and its tenant, as far as the subject names
// those. It ends when all have answered, time is up, or none of the rest is reachable, and returns the rest.
func (p *catalogProbe) await(ctx context.Context, caller adminrpc.Caller, subject names.Topic, regions []string) []string {
	others := slices.DeleteFunc(slices.Compact(slices.Sorted(slices.Values(regions))), func(region string) bool { return region == p.links.Self().Region })
	if len(others) == 0 || caller.Forwarded {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, probeTimeout)
	defer cancel()
	round := &probeRound{records: p.catalog.ExportTopicRecords(subject), pending: others}
	p.mu.Lock()
	p.open[round] = struct{}{}
	p.mu.Unlock()
	defer func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		delete(p.open, round)
	}()
	for {
		p.mu.Lock()
		pending := slices.Clone(round.pending)
		p.mu.Unlock()
		asked := false
		for _, region := range pending {
			asked = p.links.Send(geo.Address{Region: region}, probeService, round.records) || asked
		}
		if !asked || !tasks.Sleep(ctx, probeInterval) {
			return pending
		}
	}
}
