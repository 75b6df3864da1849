package storage

import (
	"context"
	"slices"
	"time"
)

// Copies of a producer's messages may be queued while its resend of them is being compared with the log. A resend that
// has no other messages becomes a DuplicateCopy. A batch that also has new ones must be compared again before it is
// numbered, so the log counts the copies that it queues under each name.

// countCopy notes a copy that has been admitted. l.mu is held.
func (l *Log) countCopy(e *Entry) {
	if e.Producer != "" && e.HasMessages() && !l.summary.runs.off {
		n := l.summary.runs.name(e.Producer)
		n.copies, n.lastUnreplicated = n.copies+1, max(n.lastUnreplicated, e.Time)
		n.explicit = n.explicit || e.ExplicitIDs
	}
}

// AwaitCopies waits until Compare can find the copies of a name's entries that have been queued. It returns their
// count, for AppendIfCompared, and the highest sequence id in the name's runs from other regions.
func (l *Log) AwaitCopies(ctx context.Context, name string) (copies uint64, highest int64, err error) {
	stored := make(chan error, 1)
	l.mu.Lock()
	if n := l.summary.runs.names[name]; n != nil {
		copies = n.copies
	}
	l.queue.push(pendingAppend{appender: l.NewAppender(), done: func(_ Position, err error) { stored <- err }})
	l.advanceAndUnlock()
	select {
	case err = <-stored:
	case <-ctx.Done():
		err = ctx.Err()
	}
	var runs []*producerRun
	l.mu.Lock()
	if n := l.summary.runs.names[name]; n != nil {
		runs = slices.DeleteFunc(slices.Clone(n.runs), func(r *producerRun) bool { return r.own })
	}
	l.mu.Unlock()
	highest = -1
	for _, r := range runs {
		highest = max(highest, l.highestID(ctx, r))
	}
	return copies, highest, err
}

// AppendIfCompared is Append for a batch that has been compared with so many copies of its producer's entries. It does
// nothing and reports false if the log has queued others, and the producer's application chooses its sequence ids.
func (a *Appender) AppendIfCompared(e Entry, copies uint64, done func(Position, error)) bool {
	l := a.log
	if e.Time == 0 {
		e.Time = time.Now().UnixMilli()
	}
	l.mu.Lock()
	if n := l.summary.runs.names[e.Producer]; n != nil && n.copies != copies && (n.explicit || e.ExplicitIDs) && !l.nonPersistent {
		l.mu.Unlock()
		return false
	}
	a.appendAndUnlock(&e, done)
	return true
}
