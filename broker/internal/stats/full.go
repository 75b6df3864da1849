package stats

import (
	"context"
	"time"

	"github.com/geminga-mq/geminga/broker/internal/topic"
)

// ageTimeout bounds the reads for the backlog's age, of one topic's stats or of one scrape. Both must answer while
// bookies do not.
const ageTimeout = time.Second

// BacklogTimes are the parts of a Topic that take reading an entry, which [Of] leaves unknown.
type BacklogTimes struct {
	// OldestAgeSeconds is -1 if no durable subscription has a backlog, or its first entry cannot be read.
	OldestAgeSeconds   int64  `json:"oldestBacklogMessageAgeSeconds"`
	OldestSubscription string `json:"oldestBacklogMessageSubscriptionName,omitempty"`
	// EarliestPublishTime is the earliest among the durable subscriptions', or 0.
	EarliestPublishTime int64 `json:"earliestMsgPublishTimeInBacklogs"`
}

// AckedRanges describes the runs of acked entries beyond the first unacked one. [Of] leaves them out, since counting
// takes time.
type AckedRanges struct {
	Ranges     int64 `json:"nonContiguousDeletedMessagesRanges"`
	RangesSize int64 `json:"nonContiguousDeletedMessagesRangesSerializedSize"`
}

func (a AckedRanges) plus(more AckedRanges) AckedRanges {
	return AckedRanges{a.Ranges + more.Ranges, a.RangesSize + more.RangesSize}
}

// Full is Of with the acked ranges, the backlog's age and, if asked for, the publish times.
func Full(ctx context.Context, t *topic.Topic, publishTimes bool) (Topic, error) {
	stats := Of(t)
	hurried, cancel := context.WithTimeout(ctx, ageTimeout)
	defer cancel()
	if name, stored, _ := t.OldestInBacklog(hurried); name != "" { // otherwise the age stays unknown
		stats.OldestSubscription, stats.OldestAgeSeconds = name, max(int64(time.Since(stored)/time.Second), 0)
	}
	for _, sub := range t.Subscriptions().All() {
		one, listed := stats.Subscriptions[sub.Cursor().Name()]
		if !listed {
			continue
		}
		one.Ranges, one.RangesSize = sub.Cursor().AckedRanges()
		stats.AckedRanges = stats.plus(one.AckedRanges)
		if publishTimes {
			var err error
			one.EarliestPublishTime, err = t.Messages().EarliestPublishTime(ctx, sub)
			if err != nil {
				return stats, err
			}
		}
		stats.Subscriptions[sub.Cursor().Name()] = one
		if one.IsDurable {
			stats.EarliestPublishTime = earlier(stats.EarliestPublishTime, one.EarliestPublishTime)
		}
	}
	return stats, nil
}

// older combines the times of two partitions.
func (b BacklogTimes) older(other BacklogTimes) BacklogTimes {
	if other.OldestSubscription != "" && other.OldestAgeSeconds > b.OldestAgeSeconds {
		b.OldestAgeSeconds, b.OldestSubscription = other.OldestAgeSeconds, other.OldestSubscription
	}
	b.EarliestPublishTime = earlier(b.EarliestPublishTime, other.EarliestPublishTime)
	return b
}

// earlier returns the earlier of two times, of which those that are not positive stand for none.
func earlier(a, b int64) int64 {
	if b > 0 && (a <= 0 || b < a) {
		return b
	}
	return a
}
