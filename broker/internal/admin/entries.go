package admin

import (
	"cmp"
	"fmt"
	"math"
	"net/http"

	"github.com/geminga-mq/geminga/broker/internal/events"
	"github.com/geminga-mq/geminga/broker/internal/topic"
	"github.com/geminga-mq/geminga/storage"
)

// scanEntries answers with a page of a topic's entries, between the indexes from and end.
func (a *api) scanEntries(r *request) (any, error) {
	from, err := parseInt(cmp.Or(r.query.Get("from"), "0"), "from", 0)
	if err != nil {
		return nil, err
	}
	end, err := parseInt(cmp.Or(r.query.Get("end"), fmt.Sprint(int64(math.MaxInt64))), "end", 0)
	if err != nil {
		return nil, err
	}
	name, partitions, err := a.servedTopic(r)
	if err != nil || partitions > 0 {
		return jsonObject{"partitions": partitions}, err
	}
	c := forwardedCall{method: get, path: fmt.Sprintf("/entries?from=%d&end=%d", from, end)}
	page, err := withTopic(a, r, name, c, func(t *topic.Topic) (topic.Page, error) { return t.Messages().Scan(r.ctx, from, end) })
	if events.IsTopic(name) && err != nil && statusOf(err) == http.StatusNotFound {
		return topic.Page{Entries: []topic.PageEntry{}}, nil // it is made at the first change
	}
	if err != nil {
		return nil, err
	}
	epochBits, err := a.clientPosition(r, storage.Position{}) // only the failover epoch is set
	for i, e := range page.Entries {
		if !(storage.Position{Ledger: e.Ledger, Entry: e.Entry}).Portable() {
			page.Entries[i].Ledger |= epochBits.Ledger
		}
	}
	return page, err
}
