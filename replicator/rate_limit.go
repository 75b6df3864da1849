package replicator

import (
	"context"
	"time"

	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/storage"
)

// Under a limit, a second's allowance goes out in this many requests.
const requestsPerSecond = 10

// rateLimit is in messages and bytes a second. Zero is no limit.
type rateLimit struct{ messages, bytes float64 }

// readSize returns how much to read for one request.
func (l *rateLimit) readSize() (entries, bytes int) {
	entries, bytes = maxRequestEntries, maxRequestData
	if l.messages > 0 {
		entries = int(min(float64(entries), l.messages/requestsPerSecond))
	}
	if l.bytes > 0 {
		bytes = int(min(float64(bytes), l.bytes/requestsPerSecond))
	}
	return max(entries, 1), max(bytes, 1)
}

// pacer waits after each request and not before, so an entry larger than a second's allowance still gets through.
type pacer struct {
	limit *rateLimit
	until time.Time
}

func (p *pacer) spend(l *rateLimit, entries []storage.Entry) {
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
	p.limit = l
	p.until = time.Now().Add(time.Duration(min(seconds, 1e9) * float64(time.Second)))
}

// wait returns once the limit allows another request, or has changed.
func (p *pacer) wait(ctx context.Context, current func() *rateLimit) {
	for current() == p.limit && time.Until(p.until) > 0 {
		if !tasks.Sleep(ctx, min(time.Until(p.until), time.Second/requestsPerSecond)) {
			return
		}
	}
}
