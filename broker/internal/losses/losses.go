// Package losses handles the entries that have no sound copy in this region. A [Service] fetches those of this node's
// topics from other regions, reports the rest, and gives them up when an operator asks. Nothing is given up unasked.
//
// It also asks other regions how far they know an origin, for a topic whose region may have been put back from a copy.
package losses

import (
	"context"
	"errors"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/geminga-mq/geminga/broker/adminapi"
	"github.com/geminga-mq/geminga/broker/internal/events"
	"github.com/geminga-mq/geminga/broker/internal/schema"
	"github.com/geminga-mq/geminga/broker/internal/topic"
	"github.com/geminga-mq/geminga/geo"
	"github.com/geminga-mq/geminga/internal/ledgerlabel"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/prom"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/policy"
	"github.com/geminga-mq/geminga/storage"
)

const (
	// The bookies are asked what they have lost every lossInterval. What no other region has is asked for
	// again after a pause that doubles up to lastRestoreRetry.
	lossInterval          = 2 * time.Second
	lastRestoreRetry      = 16 * time.Second
	restoreTimeout        = 30 * time.Second
	maxConcurrentRestores = 4
)

type Options struct {
	Region  string
	Storage *storage.Service
	Catalog *policy.Catalog
	Links   *geo.Links
	Schemas *schema.Registry
	Logger  *slog.Logger
}

// Topics are the topics that this node owns.
type Topics interface {
	// Find returns a topic if it is open, and Load opens one if it exists.
	Find(names.Topic) *topic.Topic
	Load(context.Context, names.Topic) (*topic.Topic, error)
	// LoadForRegion returns a topic that another region asks about, or else the node that owns it, or neither.
	LoadForRegion(ctx context.Context, name string) (t *topic.Topic, owner string, err error)
	// Reload returns once a topic is closed. It is then loaded again.
	Reload(context.Context, *topic.Topic) error
}

// Service is one node's part in handling lost entries. It is also the collector of their metrics.
type Service struct {
	Options
	topics Topics
	tasks  *tasks.Group

	mu sync.Mutex
	// lost is the region's, as of the last round.
	lost    []adminapi.LostLedger
	records map[names.Topic]storage.LossRecord
	retries map[int64]retry // by ledger
}

// retry says when other regions are next asked for a ledger's entries.
type retry struct {
	at     time.Time
	pauses tasks.Backoff
}

func labelled(losses []storage.Loss) []adminapi.LostLedger {
	all := make([]adminapi.LostLedger, len(losses))
	for i, loss := range losses {
		all[i] = adminapi.LostLedger{Loss: loss, Label: ledgerlabel.Of(loss.Metadata), UnreachableRegions: []string{}}
	}
	return all
}

// Start returns a service that leaves the topics alone until Serve.
func Start(ctx context.Context, o Options) (*Service, error) {
	s := &Service{Options: o, tasks: tasks.NewGroup(), records: map[names.Topic]storage.LossRecord{}}
	stop, err := o.Storage.FollowLossRecords(ctx, s.observe)
	if err != nil {
		return nil, err
	}
	s.tasks.OnStop(stop)
	return s, nil
}

// Serve starts restoring entries, and answering other regions.
func (s *Service) Serve(topics Topics) {
	s.topics = topics
	s.tasks.Every(lossInterval, s.round)
	s.tasks.OnStop(
		geo.HandleRPC(s.Links, lostEntriesSubject, s.answer),
		geo.HandleRPC(s.Links, originMarkSubject, s.answerOriginMark),
		s.Schemas.AnswerLosses())
}

func (s *Service) Close() { s.tasks.Stop() }

func (s *Service) observe(log string, record storage.LossRecord) {
	name, err := names.TopicOfLog(log)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.records[name] = record
	if err != nil || record.GivenUp == 0 && len(record.Notices) == 0 {
		delete(s.records, name)
	}
}

// Survey asks the region's bookies what they have lost. Notices are by topic.
func (s *Service) Survey(ctx context.Context) (lost []adminapi.LostLedger, notices map[names.Topic][]string, err error) {
	losses, err := s.Storage.Losses(ctx)
	s.mu.Lock()
	records := maps.Clone(s.records)
	s.mu.Unlock()
	notices = map[names.Topic][]string{}
	for name, followed := range records {
		if len(followed.Notices) == 0 {
			continue
		}
		switch record, err := s.Storage.LossRecord(ctx, name.LogName()); {
		case errors.Is(err, storage.ErrNoLog), err == nil && record.Created != followed.Created:
			s.observe(name.LogName(), record) // it outlived its topic
		case err != nil:
			notices[name] = followed.Notices
		case len(record.Notices) > 0:
			notices[name] = record.Notices
		}
	}
	return labelled(losses), notices, err
}

func (s *Service) round(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, restoreTimeout)
	defer cancel()
	losses, err := s.Storage.Losses(ctx)
	if err != nil {
		return // the metadata store does not answer, which shows by itself
	}
	lost, retries, now := labelled(losses), map[int64]retry{}, time.Now()
	var due []adminapi.LostLedger
	s.mu.Lock()
	for _, l := range lost {
		next, known := s.retries[l.Ledger]
		if !known {
			next.pauses = tasks.Backoff{Min: lossInterval, Max: lastRestoreRetry}
		}
		if !now.Before(next.at) && (l.IsSchema() || s.topics.Find(l.Owner()) != nil) {
			next.at = now.Add(next.pauses.Next())
			due = append(due, l)
		}
		retries[l.Ledger] = next
	}
	s.lost, s.retries = lost, retries
	s.mu.Unlock()
	tasks.Each(due, maxConcurrentRestores, func(l adminapi.LostLedger) {
		if _, err := s.restore(ctx, l, s.topics.Find(l.Owner())); err != nil && ctx.Err() == nil {
			s.Logger.Warn("lost entries cannot be stored again yet", "topic", l.Topic, "ledger", l.Ledger, "error", err)
		}
	})
}

// BlocksLoading reports whether a topic, if it is not open yet, is known not to load until an operator acts.
func (s *Service) BlocksLoading(name names.Topic) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.ContainsFunc(s.lost, func(l adminapi.LostLedger) bool {
		return l.EndUnknown && (l.Owner() == name || l.Owner() == events.TopicOf(name.Namespace))
	})
}

// restore stores again what can be had of a ledger's lost entries, and returns the regions that could not be asked.
func (s *Service) restore(ctx context.Context, l adminapi.LostLedger, t *topic.Topic) (unreachable []string, err error) {
	if l.IsSchema() {
		name := l.Owner()
		return s.Schemas.Restore(ctx, name, l.Ledger, s.Catalog.Namespaces.OtherServingRegions(name.Namespace))
	}
	if t == nil {
		return nil, nil
	}
	f := &fetcher{asks: questions{&s.Options, new(t.Name()), t.Log()}, topic: t, unreachable: map[string]error{}}
	restored, err := t.Log().Losses.Restore(ctx, l.Ledger, f.fetch)
	if restored > 0 {
		s.Logger.Info("stored lost entries again", "topic", t.Name().String(), "ledger", l.Ledger, "entries", restored)
		t.EntriesReplaced()
	}
	for _, region := range slices.Sorted(maps.Keys(f.unreachable)) {
		unreachable = append(unreachable, region+" ("+f.unreachable[region].Error()+")")
	}
	return unreachable, err
}

// These have series only for the topics that have lost something. Every broker reports the whole region's.
var (
	descs prom.Descs

	lostDesc    = descs.New("geminga_ledger_lost_entries", "Entries of a topic that have no sound copy in the region. Every broker reports all topics.", "topic")
	givenUpDesc = descs.New("geminga_ledger_given_up_entries_total", "Entries of a topic that an operator has given up.", "topic")
	noticesDesc = descs.New("geminga_ledger_loss_notices", "Other losses of a topic, such as acks or the end of a ledger, until an operator gives them up.", "topic")
)

func (s *Service) Describe(out chan<- *prometheus.Desc) { descs.Describe(out) }

func (s *Service) Collect(out chan<- prometheus.Metric) {
	type counts struct{ lost, givenUp, notices int64 }
	topics := map[string]counts{}
	s.mu.Lock()
	for name, record := range s.records {
		topics[name.String()] = counts{givenUp: record.GivenUp, notices: int64(len(record.Notices))}
	}
	for _, l := range s.lost {
		c := topics[l.Topic]
		c.lost += l.Count
		if l.EndUnknown {
			c.notices++
		}
		topics[l.Topic] = c
	}
	s.mu.Unlock()
	for topic, c := range topics {
		out <- prometheus.MustNewConstMetric(lostDesc, prometheus.GaugeValue, float64(c.lost), topic)
		out <- prometheus.MustNewConstMetric(givenUpDesc, prometheus.CounterValue, float64(c.givenUp), topic)
		out <- prometheus.MustNewConstMetric(noticesDesc, prometheus.GaugeValue, float64(c.notices), topic)
	}
}
