package admin

import (
	"cmp"
	"encoding/json"
	"fmt"
	"time"

	"github.com/geminga-mq/geminga/broker/internal/ops"
	"github.com/geminga-mq/geminga/broker/internal/stats"
	"github.com/geminga-mq/geminga/broker/internal/topic"
	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/storage"
)

// backlogHandlers measure what subscriptions have not acked. Whatever their methods, they change nothing.
type backlogHandlers struct{ *services }

func (h *backlogHandlers) routes() []route {
	return []route{
		on(get+ops.TopicPath+"/backlog", mayConsume, with(h.findTopic, h.getBacklog)),
		on(ops.BacklogSizeRoute, mayConsume, with(h.findTopic, h.getSize), notAudited, allowedWhenFull),
		on(ops.AnalyzeBacklogRoute, mayConsume, with(h.findSubscription, h.analyze), notAudited, allowedWhenFull),
	}
}

// getBacklog gives what internalStats does, in the shape of Pulsar's estimate for a topic that is not loaded.
func (h *backlogHandlers) getBacklog(r *request, t ops.Topic) (any, error) {
	logs, _, err := ofPartitions(r, t, (&statsHandlers{h.services}).internalStats)
	if err != nil {
		return nil, err
	}
	type cursorDetails struct {
		Backlog int64 `json:"cursorBacklog"`
		Ledger  int64 `json:"cursorLedgerId"`
	}
	var size, entries, backlog int64
	ledgers, cursors := []stats.Ledger{}, map[string]cursorDetails{}
	for _, log := range logs {
		size, entries, ledgers = size+log.TotalSize, entries+log.NumberOfEntries, append(ledgers, log.Ledgers...)
		for name, cursor := range log.Cursors {
			unacked := log.EntriesAddedCounter - cursor.MessagesConsumedCounter
			mark, unreadable := markOf(cursor)
			cursors[name], backlog, err = cursorDetails{cursors[name].Backlog + unacked, mark.Ledger}, backlog+unacked, cmp.Or(err, unreadable)
		}
	}
	return jsonObject{
		"topicName": t.Name.String(), "brokerName": h.Node.Self().Name, "statGeneratedAt": time.Now().UnixMilli(),
		"storageSize": size, "totalMessages": entries, "messageBacklog": backlog, "dataLedgerDetails": ledgers, "cursorDetails": cursors,
	}, err
}

func markOf(cursor stats.Cursor) (mark storage.Position, err error) {
	_, err = fmt.Sscanf(cursor.MarkDeletePosition, "%d:%d", &mark.Ledger, &mark.Entry)
	return mark, err
}

// entryOrEarliest reads a message id that may be absent. A batch counts whole, so the id's place in it does not matter.
// Nor do the properties, which Pulsar's form of an id has for making a subscription.
func (r *request) entryOrEarliest() (topic.Target, error) {
	at := topic.Target{Position: topic.Earliest, BatchIndex: -1}
	known := positionObject(&at.Position)
	known["excluded"], known["isExcluded"] = &at.Excluded, &at.Excluded
	for _, key := range []string{"batchIndex", "batchSize", "originalBatchSize", "ackSet", "firstChunkMessageId", "tracingSpan", "properties"} {
		known[key] = new(json.RawMessage)
	}
	switch err := r.decodeObject(known); {
	case err != nil:
		return at, err
	case at.Position.Ledger < -1 || at.Position.Entry < -1:
		return at, errcode.Invalid.Errorf("%d:%d is no message id", at.Position.Ledger, at.Position.Entry)
	case at.Position.Ledger == -1:
		at.Position = topic.Earliest
	case at.Position != topic.Latest:
		at.Position, _ = at.Position.SplitFailoverEpoch()
	}
	return at, nil
}

// getSize always leaves the message itself out.
func (h *backlogHandlers) getSize(r *request, t ops.Topic) (any, error) {
	after, err := r.entryOrEarliest()
	if err != nil {
		return nil, err
	}
	return h.ops.Reader.BacklogSize(r.ctx, r.caller, t, after.Position)
}

// analyze reports every entry as accepted, since there are no entry filters. Another node gets the analysis as it is.
func (h *backlogHandlers) analyze(r *request, s ops.Subscription) (any, error) {
	from, err := r.entryOrEarliest()
	if err != nil {
		return nil, err
	}
	a, err := h.ops.Reader.AnalyzeBacklog(r.ctx, r.caller, s, from)
	if err != nil || r.caller.Forwarded {
		return a, err
	}
	answer := jsonObject{
		"entries": a.Entries, "messages": a.Messages, "markerMessages": 0, "aborted": a.Aborted,
		"filterAcceptedEntries": a.Entries, "filterRejectedEntries": 0, "filterRescheduledEntries": 0,
		"filterAcceptedMessages": a.Messages, "filterRejectedMessages": 0, "filterRescheduledMessages": 0,
	}
	if a.Entries == 0 {
		return answer, nil
	}
	for key, id := range map[string]storage.Position{"firstMessageId": a.First, "lastMessageId": a.Last} {
		id, failed := h.clientPosition(r, id)
		answer[key], err = fmt.Sprintf("%d:%d", id.Ledger, id.Entry), cmp.Or(err, failed)
	}
	return answer, err
}
