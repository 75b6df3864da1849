package storage

import (
	"context"
	"errors"
	"math/rand/v2"
	"time"

	"github.com/geminga-mq/geminga/cluster"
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

// originRecord is the part of a log's head that is about its origin.
type originRecord struct {
	// Earlier are the origins that it has had before, as long as it keeps entries of them.
	Earlier []earlierOrigin `json:"earlier,omitempty"`
	OriginState
}

type earlierOrigin struct {
	Incarnation uint64 `json:"life,string"`
	Last        uint64 `json:"last"`
}

// OriginState returns what is known of the log's present origin. It does not block.
func (l *Log) OriginState() OriginState { return *l.originState.Load() }

// loadOrigin takes up the origin of a head that has just been read.
func (l *Log) loadOrigin() {
	h := &l.records.head
	h.Confirmed = h.Confirmed && l.records.revision > l.service.node.StartRevision()
	l.publishOrigin(h)
}

// forgetOrigins drops the earlier origins whose entries have all been trimmed. The log is being opened.
func (l *Log) forgetOrigins() {
	h, released := &l.records.head, l.TrimmedThrough()
	for len(h.Earlier) > 0 && released[Origin{Region: l.origin.Region, Incarnation: h.Earlier[0].Incarnation}] >= h.Earlier[0].Last {
		h.Earlier = h.Earlier[1:]
	}
	l.publishOrigin(h)
}

func (l *Log) publishOrigin(h *headRecord) {
	region := l.service.node.Region()
	var own OwnOrigins
	for _, o := range h.Earlier {
		own = append(own, OwnOrigin{Origin{Region: region, Incarnation: o.Incarnation}, o.Last})
	}
	own = append(own, FirstOrigin(Origin{Region: region, Incarnation: h.Incarnation})...)
	l.mu.Lock()
	defer l.mu.Unlock()
	l.origin = own.Current()
	l.own.Store(&own)
	l.originState.Store(new(h.OriginState))
}

// changeOrigin edits the head, durably.
func (l *Log) changeOrigin(ctx context.Context, edit func(*headRecord)) error {
	return l.runTask(ctx, func(ctx context.Context) error {
		var edited headRecord
		_, err := l.records.commitHead(ctx, cluster.Change{}, func(h *headRecord) { edit(h); edited = *h })
		if err == nil {
			l.publishOrigin(&edited)
		}
		return err
	})
}

// confirmInMemory costs no write. Should the log not write its head again, its next owner only has to ask once more.
func (l *Log) confirmInMemory() {
	l.records.mu.Lock()
	defer l.records.mu.Unlock()
	l.records.head.Confirmed = true
	l.publishOrigin(&l.records.head)
}

// ConfirmOrigin records that no peer holds a number of the present origin that the log does not.
func (l *Log) ConfirmOrigin(ctx context.Context) error {
	if l.OriginState().Unchecked == nil {
		l.confirmInMemory()
		return nil
	}
	return l.changeOrigin(ctx, func(h *headRecord) { h.Confirmed, h.Unchecked = true, nil })
}

// ExtendUnchecked records that the log goes on under its present origin without an answer from its peers.
func (l *Log) ExtendUnchecked(ctx context.Context) error {
	if l.OriginState().Unchecked != nil {
		l.confirmInMemory()
		return nil
	}
	mark := l.Mark(l.Origin())
	return l.changeOrigin(ctx, func(h *headRecord) { h.Confirmed, h.Unchecked = true, &mark })
}

// RecordReused records that another region holds the present origin up to theirs, while this log may have given
// out the numbers above after itself. It then fails the log, since the origin cannot be replaced under producers.
func (l *Log) RecordReused(ctx context.Context, after, theirs uint64) error {
	err := l.changeOrigin(ctx, func(h *headRecord) {
		h.OriginState = OriginState{Reused: &Reused{Incarnation: h.Incarnation, After: after, Theirs: theirs, Found: time.Now().UnixMilli()}}
	})
	if err == nil {
		l.fail(errReused)
	}
	return err
}

// ReplaceOrigin ends the present origin and starts a new one. No producer may be appending. Messages whose
// numbers were reused are appended again, which is how they can reach other regions. If that fails, it can be repeated.
func (l *Log) ReplaceOrigin(ctx context.Context) error {
	if reused := l.OriginState().Reused; !reused.Pending() || reused.Incarnation == l.Origin().Incarnation {
		last := l.Mark(l.Origin())
		err := l.changeOrigin(ctx, func(h *headRecord) {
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
	done := *l.OriginState().Reused
	if err := l.reappendReused(ctx, &done); err != nil {
		return err
	}
	done.Reappended = true
	return l.changeOrigin(ctx, func(h *headRecord) { h.Confirmed, h.Reused = true, &done })
}

// reappendReused appends the entries of reused numbers again. Nothing else takes numbers or is trimmed meanwhile,
// so the mark of the new origin says how many an earlier attempt has done.
func (l *Log) reappendReused(ctx context.Context, reused *Reused) error {
	const entriesAtOnce = 1024
	done, appender := l.PendingMark(l.Origin()), l.NewAppender()
	for next, end := l.Bounds(); next < end; {
		entries, err := l.Read(ctx, next, entriesAtOnce, replayBytes)
		if err != nil {
			return err
		}
		outcomes, appended := make(chan error, len(entries)), 0
		for _, e := range entries {
			e.ForPeers()
			next = e.Index + 1
			switch {
			case !reused.Covers(&e) || (e.Kind != Message && e.Kind != ControlEntry):
			case done > 0:
				done--
			default:
				appended++
				appender.Append(Entry{Kind: e.Kind, Time: e.Time, Count: e.Count, Due: e.Due, ReplicateTo: e.ReplicateTo, Data: e.Data},
					func(_ Position, err error) { outcomes <- err })
			}
		}
		for range appended {
			select {
			case err = <-outcomes:
			case <-ctx.Done():
				err = ctx.Err()
			}
			if err != nil {
				return err
			}
		}
	}
	return nil
}
