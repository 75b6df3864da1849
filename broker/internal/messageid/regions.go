package messageid

import (
	"bytes"
	"context"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/geo"
	"github.com/geminga-mq/geminga/internal/stored"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/internal/version"
	"github.com/geminga-mq/geminga/storage"
)

const (
	subject   = "message-ids"
	keyPrefix = "message-ids/"

	exchangeInterval = time.Second
	// askTimeout is how long a consumer waits for a peer's answer, before its epoch is taken from the clock instead.
	askTimeout  = time.Second
	saveTimeout = 5 * time.Second
	// leadPrecision keeps drift from causing writes.
	leadPrecision = 100 * time.Millisecond
)

var regionsRecordFormat = stored.Format{Name: "message id record", Version: 1}

// regionsRecord is what a node must still know of the other regions if it starts while they are away.
type regionsRecord struct {
	// Lead is how far the clock is ahead of the node's time, in epochs.
	Lead int64 `json:"lead,omitempty"`
	// HasVersion1 has the regions whose link had version 1 when it was last up.
	HasVersion1 map[string]bool `json:"older,omitempty"`
	// IDs tell each region from a rebuilt one of its name, which has forgotten what it gave out.
	IDs map[string]string `json:"ids,omitempty"`
	// RebuiltEpoch is the epoch at which one was last found to be rebuilt, and RebuiltTime the time in Unix milliseconds.
	RebuiltEpoch int64 `json:"rebuilt,omitempty"`
	RebuiltTime  int64 `json:"rebuiltTime,omitempty"`
}

// clockMessage is a question or its answer. Without a topic it only tells the clock.
type clockMessage struct {
	Region   string `json:"region"`
	RegionID string `json:"regionId"`
	Clock    int64  `json:"clock"`

	Topic        string `json:"topic,omitempty"`
	Subscription string `json:"subscription,omitempty"`

	Highest int64 `json:"highest,omitempty,string"`
	// Owner is the node to ask instead.
	Owner string `json:"owner,omitempty"`
}

// Regions is a broker's part in keeping ids in order across regions: their common clock, and the questions about what each has given out.
type Regions struct {
	region string
	node   *cluster.Node
	links  *geo.Links
	logger *slog.Logger
	clock  epochClock
	tasks  *tasks.Group

	mu    sync.Mutex
	known regionsRecord

	saved []byte // the record as it is in the store; only the exchange uses it
}

// StartRegions reads what the node knew when it stopped, and starts exchanging clocks.
func StartRegions(ctx context.Context, node *cluster.Node, links *geo.Links, logger *slog.Logger) (*Regions, error) {
	r := &Regions{region: node.Region(), node: node, links: links, logger: logger, tasks: tasks.NewGroup()}
	r.known = regionsRecord{HasVersion1: map[string]bool{}, IDs: map[string]string{}}
	if _, err := node.Store().Read(ctx, r.key(), regionsRecordFormat, &r.known); err != nil {
		return nil, err
	}
	r.saved = regionsRecordFormat.Marshal(r.known)
	r.clock.started = time.Now()
	r.clock.observe(storage.LedgerNumberAt(r.clock.started) + r.known.Lead)
	r.noteVersions()
	r.tasks.Every(exchangeInterval, r.exchange)
	return r, nil
}

func (r *Regions) key() string { return keyPrefix + r.node.Self().Name }

// Serve answers the other regions. find returns the ids of a topic, or the node that owns it, or neither if there is none.
func (r *Regions) Serve(find func(ctx context.Context, topic string) (ids *Topic, owner string, err error)) {
	r.tasks.OnStop(geo.HandleRPC(r.links, subject, func(ctx context.Context, question clockMessage) (answer clockMessage, err error) {
		r.observe(question)
		var t *Topic
		if question.Topic != "" {
			t, answer.Owner, err = find(ctx, question.Topic)
		}
		if t != nil {
			answer.Highest = t.HighestOrder(question.Subscription)
		}
		return r.withSender(answer), err
	}))
}

func (r *Regions) Close() { r.tasks.Stop() }

func (r *Regions) withSender(m clockMessage) clockMessage {
	m.Region, m.RegionID, m.Clock = r.region, r.node.RegionID(), r.clock.now()
	return m
}

func (r *Regions) observe(m clockMessage) {
	r.clock.observe(m.Clock)
	r.mu.Lock()
	defer r.mu.Unlock()
	if former := r.known.IDs[m.Region]; former != "" && former != m.RegionID {
		r.known.RebuiltEpoch, r.known.RebuiltTime = r.clock.now()+1, time.Now().UnixMilli()
	}
	r.known.IDs[m.Region] = m.RegionID
}

func (r *Regions) ask(ctx context.Context, to geo.Address, question clockMessage) (clockMessage, error) {
	answer, err := geo.Call[clockMessage](ctx, r.links, to, subject, r.withSender(question))
	if err == nil {
		r.observe(answer)
	}
	return answer, err
}

// askHighest returns the highest order that some regions have given a subscription, and whether all have answered.
func (r *Regions) askHighest(ctx context.Context, regions []string, topic, subscription string) (order int64, all bool) {
	ctx, cancel := context.WithTimeout(ctx, askTimeout)
	defer cancel()
	var highest, silent atomic.Int64
	tasks.Each(regions, len(regions), func(region string) {
		if r.links.Version(region) == version.V1 {
			return // its ids are below every portable one
		}
		question := clockMessage{Topic: topic, Subscription: subscription}
		answer, err := r.ask(ctx, geo.Address{Region: region}, question)
		if err == nil && answer.Owner != "" {
			answer, err = r.ask(ctx, geo.Address{Region: region, Node: answer.Owner}, question)
		}
		if err != nil || answer.Owner != "" || answer.Highest>>epochShift > maxEpoch()+ticks(maxLead) {
			silent.Add(1)
			return
		}
		raiseTo(&highest, answer.Highest)
	})
	return highest.Load(), silent.Load() == 0
}

// rebuiltSince returns an epoch above what a region gave out that has been rebuilt since a time in Unix milliseconds, or 0.
func (r *Regions) rebuiltSince(millis int64) int64 {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.known.RebuiltTime < millis {
		return 0
	}
	return r.known.RebuiltEpoch
}

// upgraded reports whether this region has portable ids, and none of some others is known to lack them.
func (r *Regions) upgraded(regions []string) bool {
	if r.node.RegionVersion() < version.V2 {
		return false
	}
	r.noteVersions()
	r.mu.Lock()
	defer r.mu.Unlock()
	return !slices.ContainsFunc(regions, func(region string) bool { return r.known.HasVersion1[region] })
}

func (r *Regions) noteVersions() {
	links, older := r.links.Status(), r.node.RegionVersion() < version.V2
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, link := range links {
		switch {
		case link.PeerVersion >= version.V2:
			delete(r.known.HasVersion1, link.Region)
		case link.PeerVersion == version.V1 || older:
			r.known.HasVersion1[link.Region] = true
		}
	}
}

// exchange tells each region the clock and hears its own, and then saves what has changed.
func (r *Regions) exchange(ctx context.Context) {
	r.noteVersions()
	links := slices.DeleteFunc(r.links.Status(), func(link geo.LinkStatus) bool { return link.Version < version.V2 })
	tasks.Each(links, len(links), func(link geo.LinkStatus) {
		ctx, cancel := context.WithTimeout(ctx, askTimeout)
		defer cancel()
		_, _ = r.ask(ctx, geo.Address{Region: link.Region}, clockMessage{}) // the next exchange tries again
	})

	r.mu.Lock()
	if lead := r.clock.now() - storage.LedgerNumberAt(time.Now()); max(lead-r.known.Lead, r.known.Lead-lead) >= ticks(leadPrecision) {
		r.known.Lead = lead
	}
	known := regionsRecordFormat.Marshal(r.known)
	r.mu.Unlock()
	if bytes.Equal(known, r.saved) {
		return
	}
	saving, cancel := context.WithTimeout(ctx, saveTimeout)
	defer cancel()
	_, err := r.node.Store().Commit(saving, cluster.Change{Puts: []cluster.Record{{Key: r.key(), Value: known}}})
	if err == nil {
		r.saved = known
	} else if ctx.Err() == nil {
		r.logger.Debug("saving the clock of message ids, which will be tried again", "error", err)
	}
}

const (
	// maxLead is how far ahead of this node's time an epoch is believed.
	maxLead = 10 * 365 * 24 * time.Hour
	// maxStep is how far a subscription's epoch can put the clock forward, since a client's seek can raise one.
	maxStep = time.Hour
	// maxLedgerLead is how far ahead of this node's time ledgers are numbered. A region that is put back from a copy goes by the time.
	maxLedgerLead = time.Minute
)

func ticks(d time.Duration) int64 { return int64(d / storage.LedgerTick) }

func maxEpoch() int64 { return storage.LedgerNumberAt(time.Now().Add(maxLead)) }

// epochClock counts epochs. It never goes back, and once it has heard of a faster clock it keeps step with that. So regions
// that are cut off from each other still agree on it, to within a message's way and their drift since.
type epochClock struct {
	started time.Time
	atStart atomic.Int64
}

func (c *epochClock) now() int64 {
	c.observe(storage.LedgerNumberAt(time.Now()))
	return c.atStart.Load() + ticks(time.Since(c.started))
}

func (c *epochClock) observe(epoch int64) {
	if epoch <= maxEpoch() {
		raiseTo(&c.atStart, epoch-ticks(time.Since(c.started)))
	}
}

// observeSubscription takes note of a subscription's epoch, and reports whether ledgers may be given that number.
func (c *epochClock) observeSubscription(epoch int64) bool {
	if epoch <= c.now()+ticks(maxStep) {
		c.observe(epoch)
	}
	return epoch <= storage.LedgerNumberAt(time.Now().Add(maxLedgerLead))
}
