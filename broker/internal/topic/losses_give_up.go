package topic

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/storage"
)

const (
	// adminLoadTimeout is how long an admin waits for a topic that may never load.
	adminLoadTimeout = 5 * time.Second
	// abandonRounds allows for a load that stops at each of its ledgers in turn.
	abandonRounds = 8
)

// ErrNotGivenUp is the cause of a refusal to give entries up.
var ErrNotGivenUp = errors.New("nothing was given up")

// LossReport lists the entries of a topic that have no sound copy, or those that have just been given up.
type LossReport struct {
	Entries int64 `json:"entries"`
	// GivenUp counts all that ever were.
	GivenUp int64        `json:"givenUp"`
	Ledgers []LostLedger `json:"ledgers"`
	// Notices tell of losses that the topic has gone on without.
	Notices []string `json:"notices"`
}

// Refusal returns why the entries should not be given up unless an operator insists, or nil.
func (r LossReport) Refusal() error {
	var places []string
	for _, l := range r.Ledgers {
		for _, node := range l.UnreachableNodes {
			places = append(places, "node "+node)
		}
		for _, region := range l.UnreachableRegions {
			places = append(places, "region "+region)
		}
	}
	if len(places) == 0 {
		return nil
	}
	slices.Sort(places)
	return fmt.Errorf("%w, because a sound copy may be in %s: bring that back, or insist with force", ErrNotGivenUp, strings.Join(slices.Compact(places), ", "))
}

// List reports on a topic that this node owns, whether or not it loads. It first fetches what other regions can give.
func (w *Losses) List(ctx context.Context, name names.Topic) (LossReport, error) {
	e, err := w.inspect(ctx, name)
	return e.LossReport, err
}

// lossInspection is a report, with the topic's handle or else why it has none.
type lossInspection struct {
	LossReport
	handle  *topicHandle
	loadErr error
	notices []string // as the log has them
}

// hasNoLog reports whether the name can have lost only schemas, which need no topic.
func (e lossInspection) hasNoLog() bool { return e.loadErr != nil && CodeOf(e.loadErr) == NotFound }

func (w *Losses) inspect(ctx context.Context, name names.Topic) (e lossInspection, err error) {
	r := w.registry
	loading, cancel := context.WithTimeout(ctx, adminLoadTimeout)
	defer cancel()
	e.handle, e.loadErr = r.loadOwned(loading, name, false)
	ledgers, err := r.storage.LedgersOf(ctx, name.LogName())
	if err != nil {
		return e, err
	}
	for _, version := range r.schemas.Ledgers(name) {
		ledgers = append(ledgers, version.Ledger)
	}
	losses, err := r.storage.LossesIn(ctx, ledgers)
	if err != nil {
		return e, err
	}
	ledgers, unreachable := nil, map[int64][]string{}
	for _, l := range labelled(losses) {
		// With no bookie to write to, the operator has to abandon the copies first.
		unreachable[l.Ledger], err = w.restore(ctx, l, e.handle)
		if err != nil && len(l.UnreachableNodes) == 0 {
			return e, err
		}
		ledgers = append(ledgers, l.Ledger)
	}
	if losses, err = r.storage.LossesIn(ctx, ledgers); err != nil {
		return e, err
	}
	record, err := r.storage.LossRecord(ctx, name.LogName())
	if e.hasNoLog() {
		err = nil
	}
	e.LossReport, e.notices = LossReport{
		GivenUp: record.GivenUp, Ledgers: labelled(losses), Notices: []string{},
	}, record.Notices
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
func (w *Losses) GiveUp(ctx context.Context, name names.Topic, force bool, most int64) (LossReport, error) {
	r := w.registry
	e, err := w.inspect(ctx, name)
	switch {
	case err != nil:
		return LossReport{}, err
	case e.Entries > most:
		return LossReport{}, fmt.Errorf("%w, because %d entries of %s have no sound copy by now: look again", ErrNotGivenUp, e.Entries, name)
	case !force && e.Refusal() != nil:
		return LossReport{}, e.Refusal()
	}
	waitsForNode := func(l LostLedger) bool { return len(l.UnreachableNodes) > 0 }
	for round := 0; force && round < abandonRounds && (e.handle == nil && !e.hasNoLog() || slices.ContainsFunc(e.Ledgers, waitsForNode)); round++ {
		// A writer that went on could get receipts from members that have left its ledger.
		if e.handle != nil {
			r.reload(e.handle)
			if err := await(ctx, e.handle.released, name); err != nil {
				return LossReport{}, err
			}
		}
		for _, l := range e.Ledgers {
			if err := r.storage.AbandonCopies(ctx, l.Ledger); errors.Is(err, storage.ErrOlderBookie) {
				return LossReport{}, fmt.Errorf("%w, because %w: upgrade it first, which may bring the entries back", ErrNotGivenUp, err)
			} else if err != nil && !errors.Is(err, storage.ErrNoLedger) {
				return LossReport{}, err
			}
		}
		tasks.Sleep(ctx, minRetryDelay)
		if e, err = w.inspect(ctx, name); err != nil && e.loadErr == nil {
			return LossReport{}, err
		}
	}
	if e.hasNoLog() && !slices.ContainsFunc(e.Ledgers, waitsForNode) {
		return e.LossReport, w.giveUpSchemas(ctx, name, e.Ledgers)
	}
	if e.handle == nil {
		return LossReport{}, e.loadErr
	}

	log := e.handle.topic.Load().log
	defer e.handle.entriesReplaced()
	e.Entries = 0
	for i, l := range e.Ledgers {
		e.Ledgers[i].Loss, err = log.GiveUp(ctx, l.Loss)
		if err == nil && l.isSchema() && e.Ledgers[i].Count > 0 {
			err = r.schemas.GiveUp(ctx, name, l.Ledger, len(l.UnreachableRegions) > 0)
		}
		if err != nil {
			return LossReport{}, fmt.Errorf("giving up entries of ledger %d of %s: %w", l.Ledger, name, err)
		}
		e.Entries += e.Ledgers[i].Count
	}
	if len(e.notices) > 0 {
		if err := log.ClearNotices(ctx, e.notices); err != nil {
			return LossReport{}, err
		}
	}
	record, err := r.storage.LossRecord(ctx, name.LogName())
	e.GivenUp = record.GivenUp
	return e.LossReport, err
}

func (w *Losses) giveUpSchemas(ctx context.Context, name names.Topic, lost []LostLedger) error {
	for _, l := range lost {
		w.registry.logger.Warn("giving up a schema that has no sound copy", "topic", name.String(), "ledger", l.Ledger)
		if err := w.registry.schemas.GiveUp(ctx, name, l.Ledger, len(l.UnreachableRegions) > 0); err != nil {
			return fmt.Errorf("giving up the schema in ledger %d of %s: %w", l.Ledger, name, err)
		}
	}
	return nil
}
