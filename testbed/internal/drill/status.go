package drill

import (
	"context"
	"errors"
	"net/http"
	"slices"
	"sync"
	"time"

	"github.com/geminga-mq/geminga/testbed/internal/judge"
	"github.com/geminga-mq/geminga/testbed/internal/poll"
)

const (
	// statusPath has a region call itself behind well before the judge takes a consumer for stuck.
	statusPath    = "/geminga/v1/status?maxLag=15s"
	statusTimeout = 5 * time.Second
)

// statusPoller asks each region for its status, one node after another, for as long as the drill runs.
type statusPoller struct {
	stop func()

	mu sync.Mutex
	// addresses are a copy, since the steps change which nodes run.
	addresses map[string][]string
	statuses  []judge.Status
}

func pollStatuses(ctx context.Context, a admin, regions []string, now func() time.Duration) *statusPoller {
	ctx, cancel := context.WithCancel(ctx)
	var polling sync.WaitGroup
	p := &statusPoller{addresses: map[string][]string{}, stop: func() { cancel(); polling.Wait() }}
	for _, region := range regions {
		p.ask(region, a.addresses(region))
		polling.Go(func() {
			for turn := 0; ctx.Err() == nil; turn++ {
				p.poll(ctx, a, region, turn, now)
				_ = poll.Sleep(ctx, judge.StatusInterval) // the loop ends with ctx
			}
		})
	}
	return p
}

// ask says which of a region's nodes are to be asked from now on.
func (p *statusPoller) ask(region string, addresses []string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.addresses[region] = addresses
}

func (p *statusPoller) poll(ctx context.Context, a admin, region string, turn int, now func() time.Duration) {
	p.mu.Lock()
	addresses := p.addresses[region]
	p.mu.Unlock()
	ctx, cancel := context.WithTimeout(ctx, statusTimeout)
	defer cancel()
	status, err := judge.Status{Region: region, Asked: now()}, errors.New("no node is running")
	var answer verdict
	if len(addresses) > 0 {
		err = a.callNode(ctx, addresses[turn%len(addresses)], http.MethodGet, statusPath, nil, &answer)
	}
	if err != nil {
		status.Problems = []string{err.Error()}
	} else {
		status.Answered, status.Healthy, status.Problems = now(), answer.Healthy, answer.Problems
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.statuses = append(p.statuses, status)
}

func (p *statusPoller) all() []judge.Status {
	p.mu.Lock()
	defer p.mu.Unlock()
	return slices.Clone(p.statuses)
}

type verdict struct {
	Healthy  bool
	Problems []string
}

// troubles are what has been seen to be wrong. Each lasts from when it was first seen until it was last seen.
type troubles struct {
	all []judge.Trouble
	// lasting has, by region and description, the index of each that was there at the last look.
	lasting map[string]map[string]int
}

func (t *troubles) observe(region string, present []string, now time.Duration) {
	lasting := map[string]int{}
	for _, what := range present {
		i, ok := t.lasting[region][what]
		if !ok {
			i, t.all = len(t.all), append(t.all, judge.Trouble{Region: region, What: what, Span: judge.Span{From: now}})
		}
		lasting[what], t.all[i].Until = i, now
	}
	if t.lasting == nil {
		t.lasting = map[string]map[string]int{}
	}
	t.lasting[region] = lasting
}

// end is for when nobody will be looking, so that a trouble that comes back is not taken to have lasted.
func (t *troubles) end() { clear(t.lasting) }
