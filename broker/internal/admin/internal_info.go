package admin

import (
	"cmp"
	"fmt"
	"time"

	"github.com/geminga-mq/geminga/internal/names"
)

// getInternalInfo gives what internalStats does, in the shape of Pulsar's record of a managed ledger.
func (a *api) getInternalInfo(r *request) (any, error) {
	name, count, err := a.servedTopic(r)
	if err != nil {
		return nil, err
	}
	if count == 0 {
		return a.internalInfo(r, name)
	}
	partitions := partitionsOf(name, count)
	all, err := mapConcurrently(partitions, func(partition names.Topic) (jsonObject, error) { return a.internalInfo(r, partition) })
	byName := jsonObject{}
	for i, info := range all {
		byName[partitions[i].String()] = info
	}
	return jsonObject{"partitionTopicMetaData": partitionsData{count}, "partitions": byName}, err
}

func (a *api) internalInfo(r *request, name names.Topic) (jsonObject, error) {
	log, err := a.internalStats(r, name)
	if err != nil {
		return nil, err
	}
	cursors := jsonObject{}
	for subscription, cursor := range log.Cursors {
		var ledger, entry int64
		_, unreadable := fmt.Sscanf(cursor.MarkDeletePosition, "%d:%d", &ledger, &entry)
		cursors[subscription] = jsonObject{"markDelete": jsonObject{"ledgerId": ledger, "entryId": entry}}
		err = cmp.Or(err, unreadable)
	}
	stats, unavailable := a.stats(r, name)
	created := time.UnixMilli(stats.CreationTimestamp).UTC().Format("2006-01-02T15:04:05.000Z")
	return jsonObject{"creationDate": created, "ledgers": log.Ledgers, "cursors": cursors}, cmp.Or(err, unavailable)
}
