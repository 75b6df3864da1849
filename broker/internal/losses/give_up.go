package losses

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/geminga-mq/geminga/broker/adminapi"
	"github.com/geminga-mq/geminga/broker/internal/topic"
	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/internal/words"
	"github.com/geminga-mq/geminga/storage"
)

const (
	// AdminLoadTimeout is how long an admin waits for a topic that may never load.
	AdminLoadTimeout = 5 * time.Second
	// abandonRounds allows for a load that stops at each of its ledgers in turn.
	abandonRounds = 8
	abandonPause  = 50 * time.Millisecond
)

// List reports on a topic that this node owns, whether or not it loads. It first fetches what other regions can give.
func (s *Service) List(ctx context.Context, name names.Topic) (adminapi.LossReport, error) {
	e, err := s.inspect(ctx, name)
	return e.LossReport, err
}

// inspection is a report, with the topic or else why it does not load.
type inspection struct {
	adminapi.LossReport
	topic   *topic.Topic
	loadErr error
	notices []string // as the log has them
}

// hasNoLog reports whether the name can have lost only schemas, which need no topic.
func (e inspection) hasNoLog() bool { return errcode.Of(e.loadErr) == errcode.NotFound }

func (s *Service) inspect(ctx context.Context, name names.Topic) (e inspection, err error) {
	loading, cancel := context.WithTimeout(ctx, AdminLoadTimeout)
	defer cancel()
	e.topic, e.loadErr = s.topics.Load(loading, name)
	ledgers, err := s.Storage.LedgersOf(ctx, name.LogName())
	if err != nil {
		return e, err
	}
	for _, version := range s.Schemas.Ledgers(name) {
		ledgers = append(ledgers, version.Ledger)
	}
	losses, err := s.Storage.LossesIn(ctx, ledgers)
	if err != nil {
		return e, err
	}
	ledgers, unreachable := nil, map[int64][]string{}
	for _, l := range labelled(losses) {
		// With no bookie to write to, the operator has to abandon the copies first.
		unreachable[l.Ledger], err = s.restore(ctx, l, e.topic)
		if err != nil && len(l.UnreachableNodes) == 0 {
			return e, err
		}
		ledgers = append(ledgers, l.Ledger)
	}
	losses, err = s.Storage.LossesIn(ctx, ledgers)
	if err != nil {
		return e, err
	}
	record, err := s.Storage.LossRecord(ctx, name.LogName())
	if e.hasNoLog() {
		err = nil
	}
	e.LossReport = adminapi.LossReport{GivenUp: record.GivenUp, Ledgers: labelled(losses), Notices: []string{}}
	e.notices = record.Notices
	for i, l := range e.Ledgers {
		e.Entries += l.Count
		e.Ledgers[i].UnreachableRegions = append(l.UnreachableRegions, unreachable[l.Ledger]...)
	}
	for _, notice := range record.Notices {
		e.Notices = append(e.Notices, fmt.Sprintf("%s: %s", name, notice))
	}
	if len(e.Ledgers) == 0 {
		err = cmp.Or(err, e.loadErr)
	}
	return e, err
}

// GiveUp passes over what List reports, unless that is more than most entries, and returns it. Without force it
// refuses while a node or a region that may have a copy is out of reach.
func (s *Service) GiveUp(ctx context.Context, name names.Topic, force bool, most int64) (adminapi.LossReport, error) {
	e, err := s.inspect(ctx, name)
	switch {
	case err != nil:
		return adminapi.LossReport{}, err
	case e.Entries > most:
		return adminapi.LossReport{}, fmt.Errorf("%w, because there is no sound copy of %s of %s by now: look again", adminapi.ErrNotGivenUp, words.Plural(e.Entries, "entry", "entries"), name)
	case !force && e.Refusal() != nil:
		return adminapi.LossReport{}, e.Refusal()
	}
	waitsForNode := func(l adminapi.LostLedger) bool { return len(l.UnreachableNodes) > 0 }
	for round := 0; force && round < abandonRounds && (e.topic == nil && !e.hasNoLog() || slices.ContainsFunc(e.Ledgers, waitsForNode)); round++ {
		// A writer that went on could get receipts from members that have left its ledger.
		if e.topic != nil {
			if err := s.topics.Reload(ctx, e.topic); err != nil {
				return adminapi.LossReport{}, err
			}
		}
		for _, l := range e.Ledgers {
			if err := s.Storage.AbandonCopies(ctx, l.Ledger); errors.Is(err, storage.ErrOlderBookie) {
				return adminapi.LossReport{}, fmt.Errorf("%w, because %w: upgrade it first, which may bring the entries back", adminapi.ErrNotGivenUp, err)
			} else if err != nil && !errors.Is(err, storage.ErrNoLedger) {
				return adminapi.LossReport{}, err
			}
		}
		tasks.Sleep(ctx, abandonPause)
		e, err = s.inspect(ctx, name)
		if err != nil && e.loadErr == nil {
			return adminapi.LossReport{}, err
		}
	}
	if e.hasNoLog() && !slices.ContainsFunc(e.Ledgers, waitsForNode) {
		return e.LossReport, s.giveUpSchemas(ctx, name, e.Ledgers)
	}
	if e.topic == nil {
		return adminapi.LossReport{}, e.loadErr
	}

	log := e.topic.Log()
	defer e.topic.EntriesReplaced()
	e.Entries = 0
	for i, l := range e.Ledgers {
		e.Ledgers[i].Loss, err = log.Losses.GiveUp(ctx, l.Loss)
		if err == nil && l.IsSchema() && e.Ledgers[i].Count > 0 {
			err = s.Schemas.GiveUp(ctx, name, l.Ledger, len(l.UnreachableRegions) > 0)
		}
		if err != nil {
			return adminapi.LossReport{}, fmt.Errorf("giving up entries of ledger %d of %s: %w", l.Ledger, name, err)
		}
		e.Entries += e.Ledgers[i].Count
	}
	if len(e.notices) > 0 {
		if err := log.Losses.ClearNotices(ctx, e.notices); err != nil {
			return adminapi.LossReport{}, err
		}
	}
	record, err := s.Storage.LossRecord(ctx, name.LogName())
	e.GivenUp = record.GivenUp
	return e.LossReport, err
}

func (s *Service) giveUpSchemas(ctx context.Context, name names.Topic, lost []adminapi.LostLedger) error {
	for _, l := range lost {
		s.Logger.Warn("giving up a schema that has no sound copy", "topic", name.String(), "ledger", l.Ledger)
		if err := s.Schemas.GiveUp(ctx, name, l.Ledger, len(l.UnreachableRegions) > 0); err != nil {
			return fmt.Errorf("giving up the schema in ledger %d of %s: %w", l.Ledger, name, err)
		}
	}
	return nil
}
