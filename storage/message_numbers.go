package storage

import (
	"context"
	"errors"
	"slices"
	"sort"

	"github.com/geminga-mq/geminga/internal/stored"
)

// A checkpoint follows the last after so many entries or bytes, which bounds what a search reads.
const checkpointEntries, checkpointBytes = 8192, 16 << 20

// ErrMessageTrimmed and ErrNoSuchMessage say that a message index is below those that a log has, or beyond them.
var (
	ErrMessageTrimmed = errors.New("the message has been trimmed")
	ErrNoSuchMessage  = errors.New("there is no such message yet")
)

// messageNumbers numbers a log's messages from zero, those of a batch one by one. A snapshot that lacks it starts the
// numbering at the next message.
type messageNumbers struct {
	total       int64
	checkpoints []messageCheckpoint
	bytes       int // since the last checkpoint, or since the log was opened
}

// messageCheckpoint says how many messages came before an entry.
type messageCheckpoint struct{ entry, messages int64 }

func (x *messageNumbers) add(e *Entry) {
	if e.Kind != Message {
		return
	}
	if n := len(x.checkpoints); n == 0 || e.Index-x.checkpoints[n-1].entry >= checkpointEntries || x.bytes >= checkpointBytes {
		x.checkpoints, x.bytes = append(x.checkpoints, messageCheckpoint{e.Index, x.total}), 0
	}
	x.total += int64(e.Count)
	x.bytes += len(e.Data)
}

func (x *messageNumbers) forget(first int64) {
	after := sort.Search(len(x.checkpoints), func(i int) bool { return x.checkpoints[i].entry > first })
	x.checkpoints = slices.Delete(x.checkpoints, 0, max(after-1, 0))
}

// encode returns a snapshot's section: total | list of checkpoints (entry | messages), each less the one before it.
func (x *messageNumbers) encode() []byte {
	if x.total == 0 {
		return nil
	}
	var last messageCheckpoint
	return stored.AppendList(stored.AppendInt(nil, x.total), x.checkpoints, func(dst []byte, c messageCheckpoint) []byte {
		dst, last = stored.AppendInts(dst, c.entry-last.entry, c.messages-last.messages), c
		return dst
	})
}

func (x *messageNumbers) decode(section []byte) error {
	if len(section) == 0 {
		return nil
	}
	fields := stored.Read(section)
	var last messageCheckpoint
	x.total = fields.Int()
	x.checkpoints = stored.ReadList(&fields, func() messageCheckpoint {
		last = messageCheckpoint{last.entry + fields.Int(), last.messages + fields.Int()}
		return last
	})
	return fields.Err()
}

// EntryOfMessage returns the index of the entry that holds the log's nth message, counting from zero.
func (l *Log) EntryOfMessage(ctx context.Context, n int64) (int64, error) {
	l.mu.Lock()
	bounds := append(slices.Clone(l.summary.messageNumbers.checkpoints), messageCheckpoint{l.chain.end, l.summary.messageNumbers.total})
	l.mu.Unlock()
	after := sort.Search(len(bounds), func(i int) bool { return bounds[i].messages > n })
	if after == len(bounds) {
		return 0, ErrNoSuchMessage
	} else if after == 0 {
		return 0, ErrMessageTrimmed
	}
	// It counts back from the later checkpoint, since the earlier one may have been trimmed.
	end := bounds[after]
	var held []messageCheckpoint // each entry, and the messages in it
	for next := bounds[after-1].entry; next < end.entry; {
		entries, err := l.Read(ctx, next, int(end.entry-next), searchBytes)
		if err != nil {
			return 0, err
		} else if len(entries) == 0 {
			break
		}
		for i := range entries {
			if e := &entries[i]; e.Kind == Message && e.Index < end.entry {
				held = append(held, messageCheckpoint{e.Index, int64(e.Count)})
			}
		}
		next = entries[len(entries)-1].Index + 1
	}
	for _, e := range slices.Backward(held) {
		end.messages -= e.messages
		if end.messages <= n {
			return e.entry, nil
		}
	}
	return 0, ErrMessageTrimmed
}
