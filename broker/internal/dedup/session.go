package dedup

import (
	"context"
	"time"

	"github.com/geminga-mq/geminga/internal/sequence"
	"github.com/geminga-mq/geminga/internal/wire"
	"github.com/geminga-mq/geminga/storage"
)

const (
	// After a reconnect, an entry may be a resend if it comes within resendBurst, or was published before
	// then. resendLimit ends that for a client whose clock is behind.
	resendBurst, resendLimit = 2 * time.Second, 5 * time.Minute
)

type ProducerInfo struct {
	Name                 string
	GoClient, JavaClient bool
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
	// Copies has, for each other origin that holds messages which were dropped as duplicates, the number of the last
	// such entry. The receipt must wait until enough peers hold those.
	Copies storage.Marks
}

// Session deduplicates one attachment of a producer that may have come from another region. It is for one goroutine.
//
// A region's own sequence ids identify a duplicate only if the producer continues the same run of ids. So until the
// producer has sent something new, its messages are compared by content with those that the log holds under its name,
// from every region. Its first new message starts the name's latest run. If its ids are lower than the region's, those
// are reset. When in doubt, a message is stored.
type Session struct {
	ProducerInfo
	log      *storage.Log
	filter   *Filter
	history  storage.ProducerHistory
	attached time.Time
	lastID   int64
	// filterApplies says that the region's own ids are known to fit this producer, so that filter alone decides.
	// resending says that the client may still be resending after a reconnect.
	filterApplies, resending bool
	// renumbered says that its client has been seen to give out ids a second time.
	renumbered bool
	// localIDsReset says that the region's own ids have been forgotten for it.
	localIDsReset bool
	// forgottenThrough is the id up to which its batches may have messages that the region holds and has forgotten the ids
	// of. It is -1 once the producer has used a stored id for another message.
	forgottenThrough int64
}

// Attach returns the state of a producer whose earlier appends have their outcomes.
func Attach(ctx context.Context, log *storage.Log, at ProducerInfo) (*Session, error) {
	filter, err := New(ctx, &log.Producers, at)
	if err != nil {
		return nil, err
	}
	s := &Session{
		ProducerInfo: at, log: log, filter: filter, attached: time.Now(), lastID: filter.LastID(), forgottenThrough: -1,
		filterApplies: !at.MultiRegion, resending: at.MultiRegion && at.Reconnected,
	}
	if at.MultiRegion {
		s.history = log.Duplicates.ProducerHistory(ctx, at.Name)
	}
	if s.history.Resumes {
		s.lastID = s.history.LastID
	}
	if s.history.Overruled {
		s.forgottenThrough = s.lastID
	}
	return s, nil
}

// LastID returns the highest id of the name's latest run when the producer attached. Any goroutine may call it.
func (s *Session) LastID() int64 { return s.lastID }

// Apply readies an entry for its log, as Filter.Apply does. Only a copy whose origin is usable makes it a duplicate.
func (s *Session) Apply(e *storage.Entry, m *wire.Metadata, id, highestID int64, usable func(storage.Origin) bool) (v Verdict, err error) {
	switch {
	case !s.filterApplies && id >= 0:
		v, err = s.compare(e, m, id, highestID, usable)
	case s.Renumbers && s.Reconnected && !s.history.Explicit && (s.renumbered || s.filter.highest > s.lastID):
		v.Outcome, err = s.applyUnlessRenumbered(e, m, id, highestID)
	default:
		v.Outcome, err = s.filter.Apply(e, m, id, highestID)
	}
	if (s.resending || s.history.Explicit) && s.CanSetFlags() {
		e.Resent, e.ExplicitIDs = s.mayBeResent(m), s.history.Explicit
	}
	return v, err
}

// applyUnlessRenumbered handles a client that reuses ids after a reconnect (see ProducerInfo.Renumbers). Once it sends
// the id after the one that it was told, the region's ids are reset, so that its new messages are not taken for
// duplicates.
func (s *Session) applyUnlessRenumbered(e *storage.Entry, m *wire.Metadata, id, highestID int64) (Outcome, error) {
	sent, before := *e, s.filter.dropped
	outcome, err := s.filter.Apply(e, m, id, highestID)
	if err != nil || outcome != Filtered && s.filter.dropped == before {
		return outcome, err
	}
	ctx, cancel := context.WithTimeout(context.Background(), logReadTimeout)
	defer cancel()
	sent.ProducerFirst, sent.ProducerLast = id, id
	ids, err := Format{}.SequenceIDs(ctx, &sent)
	if err != nil || !s.renumbered && !ids.Contains(s.lastID+1) {
		return outcome, err
	}
	s.renumbered, *e = true, sent
	if err := s.resetLocalIDs(ctx); err != nil {
		return Unchanged, err
	}
	return s.filter.Apply(e, m, id, highestID)
}

func (s *Session) mayBeResent(m *wire.Metadata) bool {
	if !s.resending {
		return false
	}
	since := time.Since(s.attached)
	s.resending = since < resendLimit
	return since < resendBurst || m.PublishTime < s.attached.Add(resendBurst).UnixMilli()
}

func (s *Session) compare(e *storage.Entry, m *wire.Metadata, id, highestID int64, usable func(storage.Origin) bool) (v Verdict, err error) {
	ctx, cancel := context.WithTimeout(context.Background(), logReadTimeout)
	defer cancel()
	e.Producer, e.ProducerFirst, e.ProducerLast = s.Name, id, max(id, highestID)
	digests, err := Format{}.Digests(ctx, e)
	if err != nil {
		return v, err
	}
	lowest := id
	for _, d := range digests {
		lowest = min(lowest, d.ID)
	}
	// A region that has just come back may be catching up while the producer attaches.
	if !s.history.Copies || !s.history.Explicit {
		now := s.log.Duplicates.ProducerHistory(ctx, s.Name)
		s.history.Explicit = s.history.Explicit || now.Explicit
		if !s.history.Copies {
			s.history.Copies, s.history.Elsewhere = now.Copies, now.Elsewhere
		}
	}
	// A library that numbers messages itself goes on from the id that it is first told.
	// One that a move has brought here resends only what it had published by then.
	anew := !s.Reconnected || s.history.HandedOver && !s.history.Elsewhere && m.PublishTime > s.history.Published && !s.Renumbers
	if anew && !s.history.Explicit && lowest <= s.lastID {
		s.history.Explicit = true
		_ = s.log.Duplicates.RecordExplicitIDs(ctx, s.Name) // if it cannot be saved now, the next snapshot has it
	}
	var held storage.Comparison
	switch {
	case !s.Reconnected && !s.history.Copies && !s.history.Overruled:
	case s.history.Explicit:
		held = s.log.Duplicates.Compare(ctx, e, digests, storage.Explicit)
	case s.Reconnected:
		held = s.log.Duplicates.Compare(ctx, e, digests, storage.UnknownIDSource)
	case lowest > s.lastID+1 && lowest <= s.filter.highest:
		// It may have been told the id of another application that has its name.
		held = s.log.Duplicates.Compare(ctx, e, digests, storage.LikelyExplicit)
	}
	continues := s.continuesLocalSequence(m, &held)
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
	if !continues && lowest <= s.filter.highest {
		s.forgottenThrough = max(s.forgottenThrough, s.filter.highest, s.filter.highest+sequence.MaxRanges)
		s.history.Elsewhere = s.history.Elsewhere && !s.history.Explicit
		if err := s.resetLocalIDs(ctx); err != nil {
			return v, err
		}
	}
	before := s.filter.dropped
	if found > 0 {
		v.Outcome, err = s.removeFound(ctx, e, digests, held.Originals)
	} else {
		v.Outcome, err = s.filter.Apply(e, m, id, highestID)
	}
	dropped := s.filter.dropped != before
	if continues && (dropped || v.Outcome == Filtered) && (s.history.Inherited || s.history.Copies) {
		// Ids alone do not say which entry is the original.
		for origin, mark := range s.log.Sequences.Marks().All() {
			if s.log.Origins.Own().Last(origin) == 0 && usable(origin) {
				v.dependOn(origin, mark)
			}
		}
	}
	// A message's chunks share its id, so only the last shows where the producer is.
	// And once the region's ids are forgotten, only a comparison finds what it had taken of later resends.
	mayResendMore := (s.localIDsReset || s.history.Overruled) && s.Reconnected && m.PublishTime <= s.history.Published
	// An application that batches by key may resend more after its first new message.
	if held.Differs {
		s.forgottenThrough = -1
	}
	mayResendMore = mayResendMore || s.history.Explicit && lowest <= s.forgottenThrough
	s.filterApplies = !dropped && !m.Partial() && !mayResendMore
	return v, err
}

func (v *Verdict) dependOn(origin storage.Origin, number uint64) {
	v.Copies.Raise(origin, number)
}

// continuesLocalSequence reports whether the region's own sequence ids hold for messages that were not found.
func (s *Session) continuesLocalSequence(m *wire.Metadata, held *storage.Comparison) bool {
	if held.Differs {
		return false
	}
	if s.Reconnected && (held.Unsure || s.history.Inherited && m.PublishTime <= s.history.Published) {
		return true
	}
	// A client that has reconnected may have been told its first id by a region that knew nothing of this one's.
	return !s.history.Elsewhere && (!s.Reconnected || s.history.Explicit)
}

// resetLocalIDs makes the log forget the name's sequence ids, durably.
func (s *Session) resetLocalIDs(ctx context.Context) error {
	if err := s.log.NewAppender().AppendAndWait(ctx, storage.SequenceResetEntry(s.Name, -1, -1, 0)); err != nil {
		return err
	}
	filter, err := New(ctx, &s.log.Producers, s.ProducerInfo)
	if err == nil {
		s.filter, s.localIDsReset = filter, true
	}
	return err
}

// removeFound takes out of a batch the messages that were found, and those that the region's own ids show to be stored.
func (s *Session) removeFound(ctx context.Context, e *storage.Entry, digests []storage.Digest, originals []storage.Original) (Outcome, error) {
	stored, err := s.filter.lookUp(ctx, e)
	if err != nil {
		return Unchanged, err
	}
	ids := make([]int64, len(digests))
	for i, d := range digests {
		ids[i] = d.ID
	}
	return s.filter.keepOnly(ctx, e, &stored, ids, func(i int) bool {
		return !originals[i].Found && ids[i] >= stored.Horizon && (stored.Estimated || !stored.Contains(ids[i]))
	})
}
