package admin

import (
	"cmp"
	"fmt"
	"math"

	"github.com/geminga-mq/geminga/broker/internal/lookup"
	"github.com/geminga-mq/geminga/broker/internal/ops"
	"github.com/geminga-mq/geminga/broker/internal/topic"
	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/storage"
)

const consoleTopicPath = gemingaV1 + "/topics/persistent/{tenant}/{namespace}/{topic}"

// messageHandlers read a topic's messages without subscribing.
type messageHandlers struct {
	find   finder
	ids    clientIDs
	reader *ops.Reader
}

func (h *messageHandlers) routes() []route {
	served, named := h.find.topic, h.find.subscription
	return []route{
		on(ops.PeekRoute, mayConsume, with(named, h.peek)),
		on(ops.MessageAtRoute, mayConsume, with(served, h.getMessage)),
		on(ops.ExamineRoute, mayConsume, with(h.examine, h.messageResponse)),
		on(ops.MessageIDAtRoute, mayConsume, with(served, h.findMessageID)),
		on(ops.LastMessageIDRoute, mayConsume, with(served, h.lastMessageID)),
		on(ops.ScanRoute, mayConsume, with(served, h.scanEntries)),
		on(get+consoleTopicPath+"/messages", mayConsume, with(h.examine, h.decodeEntry)),
		on(get+consoleTopicPath+"/subscription/{subscription}/messages", mayConsume, with(named, h.peekDecoded)),
	}
}

func (h *messageHandlers) peek(r *request, s ops.Subscription) (any, error) {
	n, err := parseInt(r.pathValues["count"], "the position", 1)
	if err != nil {
		return nil, err
	}
	if r.caller.Forwarded && r.boolQuery("idOnly") {
		return h.reader.LocateUnacked(r.ctx, r.caller, s, n)
	}
	m, err := h.reader.Peek(r.ctx, r.caller, s, n)
	if err != nil {
		return nil, err
	}
	return h.messageResponse(r, m)
}

func (h *messageHandlers) peekDecoded(r *request, s ops.Subscription) (any, error) {
	n, err := r.intQueryOr("messagePosition", 1, 1)
	if err != nil {
		return nil, err
	}
	m, err := h.reader.Peek(r.ctx, r.caller, s, n)
	if err != nil {
		return nil, err
	}
	return h.decodeEntry(r, m)
}

func (h *messageHandlers) getMessage(r *request, t ops.Topic) (any, error) {
	ledger, badLedger := parseInt(r.pathValues["ledger"], "the ledger", -1)
	entry, badEntry := parseInt(r.pathValues["entry"], "the entry", -1)
	if err := cmp.Or(badLedger, badEntry); err != nil {
		return nil, err
	}
	at, _ := storage.Position{Ledger: ledger, Entry: entry}.SplitFailoverEpoch()
	m, err := h.reader.MessageAt(r.ctx, r.caller, t, at)
	if err != nil {
		return nil, err
	}
	return h.messageResponse(r, m)
}

func (h *messageHandlers) examine(r *request) (topic.Message, error) {
	t, err := h.find.topic(r)
	n, badPosition := r.intQueryOr("messagePosition", 1, 1)
	switch from := r.query.Get("initialPosition"); {
	case err != nil || badPosition != nil:
		return topic.Message{}, cmp.Or(badPosition, err)
	case from == "latest" || from == "":
		n = -n
	case from != "earliest":
		return topic.Message{}, errcode.Invalid.Errorf("initialPosition is earliest or latest, not %.50q", from)
	}
	return h.reader.Examine(r.ctx, r.caller, t, n)
}

func (h *messageHandlers) findMessageID(r *request, t ops.Topic) (any, error) {
	millis, err := parseInt(r.pathValues["time"], "the time in milliseconds", 0)
	if err != nil {
		return nil, err
	}
	id, err := h.reader.MessageIDAt(r.ctx, r.caller, t, millis)
	return h.ids.messageID(r, id, err)
}

func (h *messageHandlers) lastMessageID(r *request, t ops.Topic) (any, error) {
	id, err := h.reader.LastMessageID(r.ctx, r.caller, t)
	return h.ids.messageID(r, id, err)
}

// scanEntries answers with a page of a topic's entries, between the indexes from and end.
func (h *messageHandlers) scanEntries(r *request, t ops.Topic) (any, error) {
	from, badFrom := parseInt(cmp.Or(r.query.Get("from"), "0"), "from", 0)
	end, badEnd := parseInt(cmp.Or(r.query.Get("end"), fmt.Sprint(int64(math.MaxInt64))), "end", 0)
	if err := cmp.Or(badFrom, badEnd); err != nil || t.Partitions > 0 {
		return jsonObject{"partitions": t.Partitions}, err
	}
	page, err := h.reader.Scan(r.ctx, r.caller, t, from, end)
	if err != nil || len(page.Entries) == 0 {
		return page, err
	}
	epochBits, err := h.ids.position(r, storage.Position{}) // only the failover epoch is set
	for i, e := range page.Entries {
		if !(storage.Position{Ledger: e.Ledger, Entry: e.Entry}).Portable() {
			page.Entries[i].Ledger |= epochBits.Ledger
		}
	}
	return page, err
}

// clientIDs turns the ids of messages as they are stored into those that clients see.
type clientIDs struct{ lookup *lookup.Resolver }

// position adds the namespace's failover epoch to an id, unless the id is portable. Another node gets the id as
// it is stored.
func (c clientIDs) position(r *request, id storage.Position) (storage.Position, error) {
	namespace, err := r.namespace()
	if err != nil || r.caller.Forwarded || id.Portable() {
		return id, err
	}
	epoch, err := c.lookup.FailoverEpoch(r.ctx, namespace)
	return id.WithFailoverEpoch(epoch), err
}

func (c clientIDs) messageID(r *request, id topic.MessageID, err error) (topic.MessageID, error) {
	if err != nil {
		return id, err
	}
	shown, err := c.position(r, storage.Position{Ledger: id.Ledger, Entry: id.Entry})
	id.Ledger = shown.Ledger
	return id, err
}
