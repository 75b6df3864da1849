package ops

import (
	"bytes"
	"context"
	"slices"
	"sync"
	"time"

	"github.com/geminga-mq/geminga/broker/internal/adminrpc"
	"github.com/geminga-mq/geminga/geo"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/policy"
)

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
