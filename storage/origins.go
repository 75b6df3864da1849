package storage

import (
	"context"
	"errors"
	"math"
	"math/rand/v2"
	"slices"
	"sync/atomic"
	"time"

	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/internal/tasks"
)

// A log cannot tell a restart from its region's folders having been put back from a copy, after which other
// regions may hold numbers that it would give out again. Package replicator asks them and decides. The log keeps
// what was decided.

var errReused = errors.New("another region holds numbers of its origin that it had not given out: it was put back from a copy")

// OriginState says whether a log may give out further numbers of its present origin.
type OriginState struct {
	// Confirmed says that it may. It outlasts the log's closing only for a node that was running by then:
	// the region's folders cannot have been put back under that one.
	Confirmed bool `json:"confirmed,omitempty"`
	// Unchecked, unless nil, is the mark from which the log has gone on without an answer from its peers.
	// No higher number has been sent to any of them.
	Unchecked *uint64 `json:"unchecked,omitempty"`
	// Reused, unless nil, is the last run of numbers that was found to have been given out twice.
	Reused *Reused `json:"reused,omitempty"`
}

// Reused is numbers of an origin that stand for other messages here than in another region.
type Reused struct {
	Incarnation uint64 `json:"life,string"`
	// They are above After and at most Through, which is known once the origin has been replaced.
	After   uint64 `json:"after"`
	Through uint64 `json:"through,omitempty"`
	// Theirs is how far the other region has the origin, and Found when that came out, in Unix milliseconds.
	Theirs uint64 `json:"theirs"`
	Found  int64  `json:"found"`
	// Reappended says that this log's messages of those numbers have been appended again under a new origin.
	Reappended bool `json:"repeated,omitempty"`
}

// Pending reports whether the messages are yet to be appended again.
func (r *Reused) Pending() bool { return r != nil && !r.Reappended }

// Covers reports whether an entry of the log has one of the numbers.
func (r *Reused) Covers(e *Entry) bool {
	return r != nil && e.Origin.Incarnation == r.Incarnation && r.After < e.Sequence && e.Sequence <= r.Through
}

// Missing returns how many of the other region's entries the log cannot take, since it has their numbers.
func (r *Reused) Missing() uint64 {
	if r == nil {
		return 0
	}
	return max(min(r.Through, r.Theirs), r.After) - r.After
}

type earlierOrigin struct {
	Incarnation uint64 `json:"life,string"`
	Last        uint64 `json:"last"`
}

// Origins keeps the origins under which a log numbers its own entries, in the log's head.
type Origins struct {
	*logEnv
	writer    *logWriter
	sequences *Sequences

	// own and state are the head's. They change under mu, so that an append has one origin throughout.
	own   atomic.Pointer[OwnOrigins]
	state atomic.Pointer[OriginState]
}

// OriginState returns what is known of the log's present origin. It does not block.
func (og *Origins) OriginState() OriginState { return *og.state.Load() }

// load takes up the origin of a head that has just been read.
func (og *Origins) load() {
	og.amend(func(h *headRecord) {
		h.Confirmed = h.Confirmed && og.records.revision > og.service.node.StartRevision()
	})
}

// forgetTrimmed drops the earlier origins whose entries have all been trimmed. The log is being opened.
func (og *Origins) forgetTrimmed() {
	region, released := og.current().Region, og.sequences.TrimmedThrough()
	og.amend(func(h *headRecord) {
		for len(h.Earlier) > 0 && released.Of(Origin{Region: region, Incarnation: h.Earlier[0].Incarnation}) >= h.Earlier[0].Last {
			h.Earlier = h.Earlier[1:]
		}
	})
}

// publish takes up what the head says.
func (og *Origins) publish() {
	og.mu.Lock()
	defer og.mu.Unlock()
	h, region := og.records.head.Load(), og.service.node.Region()
	var own OwnOrigins
	for _, o := range h.Earlier {
		own = append(own, OwnOrigin{Origin{Region: region, Incarnation: o.Incarnation}, o.Last})
	}
	own = append(own, FirstOrigin(Origin{Region: region, Incarnation: h.Incarnation})...)
	og.own.Store(&own)
	og.state.Store(new(h.OriginState))
}

// change edits the head, durably.
func (og *Origins) change(ctx context.Context, edit func(*headRecord)) error {
	return og.runTask(ctx, func(ctx context.Context) error {
		_, err := og.records.commitHead(ctx, cluster.Change{}, edit)
		og.publish()
		return err
	})
}

// amend is change at the cost of no write. Should the log not write its head again, its next owner only has to ask
// its peers once more.
func (og *Origins) amend(edit func(*headRecord)) {
	og.records.amendHead(edit)
	og.publish()
}

// Confirm records that no peer holds a number of the present origin that the log does not.
func (og *Origins) Confirm(ctx context.Context) error {
	if og.OriginState().Unchecked == nil {
		og.amend(func(h *headRecord) { h.Confirmed = true })
		return nil
	}
	return og.change(ctx, func(h *headRecord) { h.Confirmed, h.Unchecked = true, nil })
}

// ExtendUnchecked records that the log goes on under its present origin without an answer from its peers.
func (og *Origins) ExtendUnchecked(ctx context.Context) error {
	if og.OriginState().Unchecked != nil {
		og.amend(func(h *headRecord) { h.Confirmed = true })
		return nil
	}
	mark := og.sequences.Mark(og.current())
	return og.change(ctx, func(h *headRecord) { h.Confirmed, h.Unchecked = true, &mark })
}

// RecordReused records that another region holds the present origin up to theirs, while this log may have given
// out the numbers above after itself. It then fails the log, since the origin cannot be replaced under producers.
func (og *Origins) RecordReused(ctx context.Context, after, theirs uint64) error {
	err := og.change(ctx, func(h *headRecord) {
		h.OriginState = OriginState{Reused: &Reused{Incarnation: h.Incarnation, After: after, Theirs: theirs, Found: time.Now().UnixMilli()}}
	})
	if err == nil {
		og.records.onFailure(errReused)
	}
	return err
}

// Replace ends the present origin and starts a new one. No producer may be appending. Messages whose
// numbers were reused are appended again, which is how they can reach other regions. If that fails, it can be repeated.
func (og *Origins) Replace(ctx context.Context) error {
	if reused := og.OriginState().Reused; !reused.Pending() || reused.Incarnation == og.current().Incarnation {
		last := og.sequences.Mark(og.current())
		err := og.change(ctx, func(h *headRecord) {
			if last > 0 {
				h.Earlier = append(h.Earlier, earlierOrigin{Incarnation: h.Incarnation, Last: last})
			}
			if reused.Pending() {
				h.Reused = new(*reused)
				h.Reused.Through = last
			}
			h.Incarnation, h.Confirmed, h.Unchecked = rand.Uint64(), !reused.Pending(), nil
		})
		if err != nil || !reused.Pending() {
			return err
		}
	}
	done := *og.OriginState().Reused
	if err := og.reappendReused(ctx, &done); err != nil {
		return err
	}
	done.Reappended = true
	return og.change(ctx, func(h *headRecord) { h.Confirmed, h.Reused = true, &done })
}

// reappendReused appends the entries of reused numbers again. Nothing else takes numbers or is trimmed meanwhile,
// so the mark of the new origin says how many an earlier attempt has done.
func (og *Origins) reappendReused(ctx context.Context, reused *Reused) error {
	const entriesAtOnce = 1024
	done, appender := og.sequences.PendingMark(og.current()), &Appender{writer: og.writer}
	for next, end := og.reader.Bounds(); next < end; {
		entries, err := og.reader.Read(ctx, next, entriesAtOnce, replayBytes)
		if err != nil {
			return err
		}
		var again []Entry
		for _, e := range entries {
			e.ForPeers()
			next = e.Index + 1
			switch {
			case !reused.Covers(&e) || (e.Kind != Message && e.Kind != ControlEntry):
			case done > 0:
				done--
			default:
				again = append(again, Entry{Kind: e.Kind, Time: e.Time, Count: e.Count, Due: e.Due, ReplicateTo: e.ReplicateTo, Data: e.Data})
			}
		}
		if _, err := tasks.AwaitCallback(ctx, func(done func(MessageCount, error)) { appender.AppendAll(again, done) }); err != nil {
			return err
		}
	}
	return nil
}

// OwnOrigins are the origins under which a log has numbered entries itself, oldest first. The last is the
// present one. The entries of all of them are counted as one series, in which lag and receipts are reckoned.
// That count holds only while the log stays open. The list is never changed.
type OwnOrigins []OwnOrigin

// OwnOrigin is an origin, and the last number that the log gave out under it. Higher ones are copies: they were
// written after the point to which the log was put back.
type OwnOrigin struct {
	Origin
	Last uint64
}

// FirstOrigin returns the list of a log that has had only one origin.
func FirstOrigin(origin Origin) OwnOrigins { return OwnOrigins{{origin, math.MaxUint64}} }

// Current returns the origin of the entries that producers append.
func (own OwnOrigins) Current() Origin { return own[len(own)-1].Origin }

// Last returns the highest number of an origin that is the log's own, or zero.
func (own OwnOrigins) Last(origin Origin) uint64 {
	for _, o := range own {
		if o.Origin == origin {
			return o.Last
		}
	}
	return 0
}

// Count returns how many of the log's own entries there are up to a number, and whether that number is one of them.
func (own OwnOrigins) Count(origin Origin, number uint64) (count uint64, is bool) {
	for _, o := range own {
		if o.Origin == origin {
			return count + min(number, o.Last), number <= o.Last
		}
		count += o.Last
	}
	return 0, false
}

// Held returns how many of the log's own entries, from the first on, some marks cover.
func (own OwnOrigins) Held(marks Marks) (count uint64) {
	for _, o := range own {
		if mark := marks.Of(o.Origin); mark < o.Last {
			return count + mark
		}
		count += o.Last
	}
	return count
}

// Highest returns the count up to the latest of the log's own entries that some marks name.
func (own OwnOrigins) Highest(marks Marks) (count uint64) {
	for _, o := range slices.Backward(own) {
		if mark := marks.Of(o.Origin); mark > 0 {
			count, _ = own.Count(o.Origin, mark)
			break
		}
	}
	return count
}

// after returns the origin of the entry that follows a count, and the number before that entry's.
func (own OwnOrigins) after(count uint64) (Origin, uint64) {
	for _, o := range own[:len(own)-1] {
		if count < o.Last {
			return o.Origin, count
		}
		count -= o.Last
	}
	return own.Current(), count
}

func (og *Origins) Own() OwnOrigins { return *og.own.Load() }

func (og *Origins) current() Origin { return og.Own().Current() }

// StartedHere reports whether an entry is local or was numbered by this log, and so is no copy.
func (og *Origins) StartedHere(e *Entry) bool {
	_, own := og.Own().Count(e.Origin, e.Sequence)
	return own || e.Local
}

// ownOriginOf returns the origin that summary.add is to take for the log's own, for an entry that is replayed.
func (og *Origins) ownOriginOf(e *Entry) Origin {
	if !e.Local && og.StartedHere(e) {
		return e.Origin
	}
	return og.current()
}
