package dedup

import (
	"context"
	"time"

	"github.com/geminga-mq/geminga/internal/wire"
	"github.com/geminga-mq/geminga/storage"
)

const (
	// After a reconnect, an entry may be a resend if it comes within resendBurst, or was published before
	// then. resendLimit ends that for a client whose clock is behind.
	resendBurst, resendLimit = 2 * time.Second, 5 * time.Minute
)

// ProducerInfo describes a producer that has attached.
type ProducerInfo struct {
	Name     string
	GoClient bool
	// Reconnected says that the client may have been attached before, in any region. It then goes on
	// counting whatever id it is told. KeptCounting says that it is known to.
	Reconnected, KeptCounting bool
	// Renumbers says that its library, if it has had no receipt yet, counts on from the id that it is told
	// after a reconnect, though it has given higher ones to messages that it resends. That of C++ does.
	Renumbers bool
	// MultiRegion says that other regions serve the topic too.
	MultiRegion bool
	// CanSetFlags reports whether entries may carry Resent and ExplicitIDs.
	CanSetFlags func() bool
}

// Verdict says what is to become of an entry.
type Verdict struct {
	Outcome
	// Copies has the last number of each other origin that holds messages which were left out as duplicates.
	// A receipt for them rests on those.
	Copies storage.Marks
}

// Session is the Filter of a producer that may have come from another region. It serves one attachment, and one goroutine.
//
// A region's own sequence ids tell a duplicate only for a producer that continues the run which they describe. So until the
// producer has sent something new, its messages are compared with those that the log holds of its name, from every region.
// Its first new one makes it the name's latest run, and if its ids are lower than the region's, those are forgotten.
// Where the evidence is lacking a message is stored.
type Session struct {
	ProducerInfo
	log      *storage.Log
	filter   *Filter
	history  storage.ProducerHistory
	attached time.Time
	lastID   int64
	// filterApplies says that the filter describes this producer, and resending that its client may still be resending.
	filterApplies, resending bool
	// renumbered says that its client has been seen to give out ids a second time.
	renumbered bool
	// localIDsReset says that the region's own ids have been forgotten for it.
	localIDsReset bool
}

// Attach returns the state of a producer whose earlier appends have their outcomes.
func Attach(ctx context.Context, log *storage.Log, at ProducerInfo) (*Session, error) {
	filter, err := New(ctx, log, at.Name, at.GoClient, at.KeptCounting)
	if err != nil {
		return nil, err
	}
	a := &Session{
		ProducerInfo: at, log: log, filter: filter, attached: time.Now(), lastID: filter.LastID(),
		filterApplies: !at.MultiRegion, resending: at.MultiRegion && at.Reconnected,
	}
	if at.MultiRegion {
		a.history = log.ProducerHistory(ctx, at.Name)
	}
	if a.history.Resumes {
		a.lastID = a.history.LastID
	}
	return a, nil
}

// LastID returns the highest id of the name's latest run when the producer attached. Any goroutine may call it.
func (a *Session) LastID() int64 { return a.lastID }

// Apply readies an entry for its log, as Filter.Apply does. Only a copy whose origin is usable makes it a duplicate.
func (a *Session) Apply(e *storage.Entry, m *wire.Metadata, id, highestID int64, usable func(storage.Origin) bool) (v Verdict, err error) {
	switch {
	case !a.filterApplies && id >= 0:
		v, err = a.compare(e, m, id, highestID, usable)
	case a.Renumbers && a.Reconnected && !a.history.Explicit && (a.renumbered || a.filter.highest > a.lastID):
		v.Outcome, err = a.applyUnlessRenumbered(e, m, id, highestID)
	default:
		v.Outcome, err = a.filter.Apply(e, m, id, highestID)
	}
	if (a.resending || a.history.Explicit) && a.CanSetFlags() {
		e.Resent, e.ExplicitIDs = a.mayBeResent(m), a.history.Explicit
	}
	return v, err
}

// applyUnlessRenumbered keeps every message from the one with which the client goes back to the id after the one it was told.
func (a *Session) applyUnlessRenumbered(e *storage.Entry, m *wire.Metadata, id, highestID int64) (Outcome, error) {
	sent, before := *e, a.filter.dropped
	outcome, err := a.filter.Apply(e, m, id, highestID)
	if err != nil || outcome != Filtered && a.filter.dropped == before {
		return outcome, err
	}
	ctx, cancel := context.WithTimeout(context.Background(), logReadTimeout)
	defer cancel()
	sent.ProducerFirst, sent.ProducerLast = id, id
	ids, err := Format{}.SequenceIDs(ctx, &sent)
	if err != nil || !a.renumbered && !ids.Contains(a.lastID+1) {
		return outcome, err
	}
	a.renumbered, *e = true, sent
	if err := a.resetLocalIDs(ctx); err != nil {
		return Unchanged, err
	}
	return a.filter.Apply(e, m, id, highestID)
}

func (a *Session) mayBeResent(m *wire.Metadata) bool {
	if !a.resending {
		return false
	}
	since := time.Since(a.attached)
	a.resending = since < resendLimit
	return since < resendBurst || m.PublishTime < a.attached.Add(resendBurst).UnixMilli()
}

func (a *Session) compare(e *storage.Entry, m *wire.Metadata, id, highestID int64, usable func(storage.Origin) bool) (v Verdict, err error) {
	ctx, cancel := context.WithTimeout(context.Background(), logReadTimeout)
	defer cancel()
	e.Producer, e.ProducerFirst, e.ProducerLast = a.Name, id, max(id, highestID)
	digests, err := Format{}.Digests(ctx, e)
	if err != nil {
		return v, err
	}
	lowest := id
	for _, d := range digests {
		lowest = min(lowest, d.ID)
	}
	// A region that has just come back may be catching up while the producer attaches.
	if !a.history.Copies || !a.history.Explicit {
		now := a.log.ProducerHistory(ctx, a.Name)
		a.history.Explicit = a.history.Explicit || now.Explicit
		if !a.history.Copies {
			a.history.Copies, a.history.Elsewhere = now.Copies, now.Elsewhere
		}
	}
	// A library that numbers messages itself goes on from the id that it is first told.
	// One that a move has brought here resends only what it had published by then.
	anew := !a.Reconnected || a.history.HandedOver && !a.history.Elsewhere && m.PublishTime > a.history.Published && !a.Renumbers
	if anew && !a.history.Explicit && lowest <= a.lastID {
		a.history.Explicit = true
		_ = a.log.RecordExplicitIDs(ctx, a.Name) // if it cannot be saved now, the next snapshot has it
	}
	var held storage.Comparison
	switch {
	case !a.Reconnected && !a.history.Copies && !a.history.Overruled:
	case a.history.Explicit:
		held = a.log.Compare(ctx, e, digests, storage.Explicit)
	case a.Reconnected:
		held = a.log.Compare(ctx, e, digests, storage.UnknownIDSource)
	case lowest > a.lastID+1 && lowest <= a.filter.highest:
		// It may have been told the id of another application that has its name.
		held = a.log.Compare(ctx, e, digests, storage.LikelyExplicit)
	}
	continues := a.continuesLocalSequence(m, &held)
	found := 0
	for i, o := range held.Originals {
		switch {
		case !o.Found:
		case o.Sequence == 0:
			found++
		case usable(o.Origin):
			found++
			v.dependOn(o.Origin, o.Sequence)
		default:
			held.Originals[i].Found = false
		}
	}
	if found > 0 && found == len(digests) {
		*e = storage.Duplicate()
		return v, nil
	}
	if !continues && lowest <= a.filter.highest {
		if err := a.resetLocalIDs(ctx); err != nil {
			return v, err
		}
	}
	before := a.filter.dropped
	if found > 0 {
		v.Outcome, err = a.removeFound(ctx, e, digests, held.Originals)
	} else {
		v.Outcome, err = a.filter.Apply(e, m, id, highestID)
	}
	dropped := a.filter.dropped != before
	if continues && (dropped || v.Outcome == Filtered) && (a.history.Inherited || a.history.Copies) {
		// Ids alone do not say which entry is the original.
		for origin, mark := range a.log.Marks() {
			if a.log.Own().Last(origin) == 0 && usable(origin) {
				v.dependOn(origin, mark)
			}
		}
	}
	// A message's chunks share its id, so only the last shows where the producer is.
	// And once the region's ids are forgotten, only a comparison finds what it had taken of later resends.
	a.filterApplies = !dropped && !m.Partial() && (!a.localIDsReset && !a.history.Overruled || !a.Reconnected || m.PublishTime > a.history.Published)
	return v, err
}

func (v *Verdict) dependOn(origin storage.Origin, number uint64) {
	if v.Copies == nil {
		v.Copies = storage.Marks{}
	}
	v.Copies[origin] = max(v.Copies[origin], number)
}

// continuesLocalSequence reports whether the region's own sequence ids hold for messages that were not found.
func (a *Session) continuesLocalSequence(m *wire.Metadata, held *storage.Comparison) bool {
	if held.Differs {
		return false
	}
	if a.Reconnected && (held.Unsure || a.history.Inherited && m.PublishTime <= a.history.Published) {
		return true
	}
	// A client that has reconnected may have been told its first id by a region that knew nothing of this one's.
	return !a.history.Elsewhere && (!a.Reconnected || a.history.Explicit)
}

// resetLocalIDs makes the log forget the name's sequence ids, durably.
func (a *Session) resetLocalIDs(ctx context.Context) (err error) {
	outcome := make(chan error, 1)
	a.log.NewAppender().Append(storage.SequenceResetEntry(a.Name, -1, -1, 0), func(_ storage.Position, err error) { outcome <- err })
	select {
	case err = <-outcome:
	case <-ctx.Done():
		err = ctx.Err()
	}
	if err != nil {
		return err
	}
	filter, err := New(ctx, a.log, a.Name, a.GoClient, a.KeptCounting)
	if err == nil {
		a.filter, a.localIDsReset = filter, true
	}
	return err
}

// removeFound takes out of a batch the messages that were found, and those that the region's own ids show to be stored.
func (a *Session) removeFound(ctx context.Context, e *storage.Entry, digests []storage.Digest, originals []storage.Original) (Outcome, error) {
	stored, err := a.filter.lookUp(ctx, e)
	if err != nil {
		return Unchanged, err
	}
	ids := make([]int64, len(digests))
	for i, d := range digests {
		ids[i] = d.ID
	}
	return a.filter.keepOnly(ctx, e, &stored, ids, func(i int) bool {
		return !originals[i].Found && ids[i] >= stored.Horizon && (stored.Estimated || !stored.Contains(ids[i]))
	})
}
