package storage

import (
	"context"
	"slices"
)

// Copies of a producer's messages may be queued while its resend of them is being compared with the log. A resend that
// has no other messages becomes a DuplicateCopy. A batch that also has new ones must be compared again before it is
// numbered, so the log counts the copies that it queues under each name.

// countCopy notes a copy that has been admitted. mu is held.
func (dd *Duplicates) countCopy(e *Entry) {
	if e.Producer != "" && e.HasMessages() && !dd.summary.runs.off {
		n := dd.summary.runs.name(e.Producer)
		n.copies, n.lastUnreplicated = n.copies+1, max(n.lastUnreplicated, e.Time)
		n.explicit = n.explicit || e.ExplicitIDs
	}
}

// AwaitCopies waits until Compare can find the copies of a name's entries that have been queued. It returns their
// count, for AppendIfCompared, and the highest sequence id in the name's runs from other regions.
func (dd *Duplicates) AwaitCopies(ctx context.Context, name string) (copies uint64, highest int64, err error) {
	err = dd.writer.awaitPending(ctx, func() bool {
		if n := dd.summary.runs.names[name]; n != nil {
			copies = n.copies
		}
		return true
	})
	var runs []*producerRun
	dd.mu.Lock()
	if n := dd.summary.runs.names[name]; n != nil {
		runs = slices.DeleteFunc(slices.Clone(n.runs), func(r *producerRun) bool { return r.own })
	}
	dd.mu.Unlock()
	highest = -1
	for _, r := range runs {
		highest = max(highest, dd.highestID(ctx, r))
	}
	return copies, highest, err
}

// AppendIfCompared is Append for a batch that has been compared with so many copies of its producer's entries. It does
// nothing and reports false if the log has queued others, and the producer's application chooses its sequence ids.
func (a *Appender) AppendIfCompared(e Entry, copies uint64, done func(Position, error)) (appended bool) {
	w := a.writer
	e.setTime()
	w.update(func() {
		n := w.summary.runs.names[e.Producer]
		appended = n == nil || n.copies == copies || !n.explicit && !e.ExplicitIDs || w.nonPersistent
		if appended {
			w.push(a, &e, done)
		}
	})
	return appended
}
