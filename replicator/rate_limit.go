package replicator

import (
	"context"
	"time"

	"github.com/geminga-mq/geminga/storage"
)

// Under a limit, a second's allowance goes out in this many requests.
const requestsPerSecond = 10

// rateLimit is in messages and bytes a second. Zero is no limit.
type rateLimit struct {
	messages, bytes float64
	replaced        chan struct{} // closed once another limit applies
}

func (l *rateLimit) isNone() bool { return l.messages <= 0 && l.bytes <= 0 }

// readSize returns how much to read for one request, for which the link has some room.
func (l *rateLimit) readSize(room int) (entries, bytes int) {
	entries, bytes = min(maxRequestEntries, room/entryHeaderSize), min(maxRequestData, room)
	if l.messages > 0 {
		entries = int(min(float64(entries), l.messages/requestsPerSecond))
	}
	if l.bytes > 0 {
		bytes = int(min(float64(bytes), l.bytes/requestsPerSecond))
	}
	return max(entries, 1), max(bytes, 1)
}

// ratePause is the time that a request takes at the limit. It follows the request, so an entry larger than a second's
// allowance still gets through. A token bucket would need a burst as large as any entry for that.
type ratePause struct {
	until    time.Time
	replaced <-chan struct{}
}

func (l *rateLimit) pauseAfter(entries []storage.Entry) ratePause {
	if l.isNone() {
		return ratePause{}
	}
	var messages, bytes, seconds float64
	for i := range entries {
		messages, bytes = messages+float64(entries[i].Count), bytes+float64(len(entries[i].Data))
	}
	if l.messages > 0 {
		seconds = messages / l.messages
	}
	if l.bytes > 0 {
		seconds = max(seconds, bytes/l.bytes)
	}
	return ratePause{time.Now().Add(time.Duration(min(seconds, 1e9) * float64(time.Second))), l.replaced}
}

func (p ratePause) wait(ctx context.Context) {
	select {
	case <-time.After(time.Until(p.until)):
	case <-p.replaced:
	case <-ctx.Done():
	}
}
