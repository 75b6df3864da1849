package judge

import (
	"slices"
	"strings"
)

// sought holds what came after each seek against the log of the region that served it.
func (t *indexedHistory) sought(c *Check) {
	judged := 0
	for _, seek := range t.Seeks {
		log, ok := t.searched(seek)
		if !ok {
			continue
		}
		got := slices.DeleteFunc(slices.Clone(seek.Reads), func(r Read) bool { return t.givenUp[r.Message] })
		if len(got) == 0 {
			continue
		}
		judged++
		what, start := "the id", slices.IndexFunc(log, func(r Read) bool { return r.Message == seek.Target.Message })
		if seek.ByTime {
			what, start = "the time", slices.IndexFunc(log, func(r Read) bool { return r.Published >= log[start].Published })
		} else {
			// A consumer may be given the whole batch.
			for start > 0 && log[start].Message != got[0].Message && entryOf(log[start-1]) == entryOf(log[start]) {
				start--
			}
		}
		for i, read := range got[:min(len(got), len(log)-start)] {
			if want := log[start+i]; read.Message != want.Message {
				c.Failf("after a seek to %s of %v, message %d for %s was %v, at %.1f s, and not %v", what, seek.Target.Message, i+1, seek.Region, read.Message, read.At.Seconds(), want.Message)
				break
			}
		}
	}
	if judged == 0 {
		c.unknownf("no seek was followed by a message of a log that was read back")
	}
}

// searched returns the log in which a seek was made. There is none if the clients moved meanwhile, or the log was
// rebuilt since, in another order. It need not have been read back further than the target.
func (t *indexedHistory) searched(seek Seek) ([]Read, bool) {
	p, s := t.sent(seek.Target.Message)
	if p == nil || len(seek.Reads) == 0 {
		return nil, false
	}
	i := slices.IndexFunc(t.Assignments, func(assignment Assignment) bool {
		return assignment.Region == seek.Region && assignment.covers(s.Sent, seek.Reads[len(seek.Reads)-1].At)
	})
	if i < 0 {
		return nil, false
	}
	host := t.Assignments[i].Host
	rebuilt := slices.ContainsFunc(t.Breaks, func(b Break) bool { return b.Region == host && b.Until >= s.Sent })
	i = slices.IndexFunc(t.Logs, func(log Log) bool { return log.Region == host && log.Topic == seek.Topic })
	if rebuilt || i < 0 || len(t.places[host][seek.Target.Message]) != 1 {
		return nil, false
	}
	return t.Logs[i].Reads, true
}

// entryOf is a message's id without its index in the batch.
func entryOf(r Read) string { return r.Place[:strings.LastIndexByte(r.Place, ':')+1] }
