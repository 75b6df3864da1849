package admin

import (
	"bytes"
	"math"

	"github.com/geminga-mq/geminga/broker/internal/ops"
	"github.com/geminga-mq/geminga/broker/internal/topic"
	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/storage"
)

// subscriptionHandlers create and delete subscriptions, and move their cursors.
type subscriptionHandlers struct{ *services }

func (h *subscriptionHandlers) routes() []route {
	named, do := h.findSubscription, h.ops.Subscriptions
	count, age := pathNumber("count", "the number of messages", 1), pathNumber("seconds", "the age in seconds", 0)
	millis := pathNumber("time", "the time in milliseconds", math.MinInt64)
	all := []route{
		on(ops.SubscriptionsRoute, mayConsume, with(h.findTopic, h.list)),
		on(ops.SubscribeRoute, mayConsume, with(named, h.create), notAudited),
		on(ops.UnsubscribeRoute, mayConsume, with(named, h.delete), auditedForSubscription),
		on(ops.PropertiesRoute, mayConsume, report(named, h.ops.Reader.Properties)),
		on(ops.SetPropertiesRoute, mayConsume, performWith(named, (*request).properties, do.SetProperties), notAudited),
		on(ops.ReplicatedRoute, mayConsume, report(named, h.ops.Reader.Replicated)),
		on(ops.SetReplicatedRoute, mayConsume, performWith(named, (*request).replicated, do.SetReplicated), auditedForSubscription),

		on(post+ops.SubscriptionPath+"/skip/{count}", mayConsume, performWith(named, count, do.Skip), auditedForSubscription, allowedWhenFull),
		on(ops.SkipThroughRoute, mayConsume, performWith(named, (*request).lastToSkip, do.SkipThrough), auditedForSubscription, allowedWhenFull),
		on(ops.ExpireOlderRoute, mayConsume, performWith(named, age, do.ExpireOlder), auditedForSubscription, allowedWhenFull),
		on(ops.ExpireThroughRoute, mayConsume, performWith(named, (*request).target, do.ExpireThrough), auditedForSubscription, allowedWhenFull),
		on(ops.ResetToTimeRoute, mayConsume, performWith(named, millis, do.ResetToTime), auditedForSubscription, allowedWhenFull),
		on(ops.ResetToRoute, mayConsume, performWith(named, (*request).target, do.ResetTo), auditedForSubscription, allowedWhenFull),

		// The rest reach subscriptions that a consumer's role may be kept from.
		on(post+ops.TopicPath+"/all_subscription/expireMessages/{seconds}", tenantAdmin,
			performWith(h.findTopic, age, do.ExpireOlderInAll), auditedForSubscription, allowedWhenFull),
	}
	for _, scope := range []string{ops.NamespacePath, ops.NamespacePath + "/{bundle}"} {
		all = append(all,
			on(post+scope+"/clearBacklog", tenantAdmin, performWith(h.scope, (*request).subscription, do.ClearBacklog), allowedWhenFull),
			on(post+scope+"/clearBacklog/{subscription}", tenantAdmin, performWith(h.scope, (*request).subscription, do.ClearBacklog), allowedWhenFull),
			on(post+scope+"/unsubscribe/{subscription}", tenantAdmin, performWith(h.scope, (*request).subscription, do.Unsubscribe), allowedWhenFull))
	}
	return all
}

func (h *subscriptionHandlers) list(r *request, t ops.Topic) (any, error) {
	all, err := h.ops.Reader.Subscriptions(r.ctx, r.caller, t)
	return nonNilSlice(all), err
}

// positionObject reads a message id as its entry, which for a message of a batch is the whole batch.
func positionObject(p *storage.Position) jsonObject {
	return jsonObject{"ledgerId": &p.Ledger, "entryId": &p.Entry, "partitionIndex": new(int), "batchIndex": new(int)}
}

func (h *subscriptionHandlers) create(r *request, s ops.Subscription) (any, error) {
	start := topic.Latest
	var properties map[string]string
	known := positionObject(&start)
	known["properties"] = &properties
	if bytes.HasPrefix(bytes.TrimSpace(r.body), []byte(`"`)) {
		var named bool
		if start, named = map[string]storage.Position{"earliest": topic.Earliest, "latest": topic.Latest}[r.text()]; !named {
			return nil, errcode.Malformed.Errorf(`a subscription starts at "earliest", "latest" or a message id, not at %.50q`, r.text())
		}
	} else if err := r.decodeObject(known); err != nil {
		return nil, err
	}
	start, _ = start.SplitFailoverEpoch()
	return nil, h.ops.Subscriptions.Create(r.ctx, r.caller, s, start, properties, r.boolQuery("replicated"))
}

func (h *subscriptionHandlers) delete(r *request, s ops.Subscription) (any, error) {
	return nil, h.ops.Subscriptions.Delete(r.ctx, r.caller, s, r.boolQuery("force"))
}

func (r *request) replicated() (on bool, err error) {
	err = r.decode(&on, "true")
	return on, err
}

// properties takes an absent body for none, which is how the Java client clears them.
func (r *request) properties() (properties map[string]string, err error) {
	err = r.decodeIfGiven(&properties, `{"owner": "billing"}`)
	return properties, err
}

// lastToSkip lets another node say where to stop.
func (r *request) lastToSkip() (last storage.Position, err error) {
	last = topic.Latest
	if r.caller.Forwarded {
		err = r.decodeObject(positionObject(&last))
	}
	return last, err
}

func pathNumber(key, what string, least int64) func(*request) (int64, error) {
	return func(r *request) (int64, error) { return parseInt(r.pathValues[key], what, least) }
}

func (r *request) target() (topic.Target, error) {
	to := topic.Target{Position: storage.Position{Ledger: math.MinInt64, Entry: math.MinInt64}, BatchIndex: -1}
	known := positionObject(&to.Position)
	known["batchIndex"], known["excluded"], known["isExcluded"] = &to.BatchIndex, &to.Excluded, &to.Excluded
	switch err := r.decodeObject(known); {
	case err != nil:
		return to, err
	case to.Position.Ledger < -1 || to.Position.Entry < -1 || to.BatchIndex < -1:
		return to, errcode.Invalid.Errorf(`this request needs a message id, such as {"ledgerId": 12, "entryId": 3}`)
	case to.Position != topic.Earliest && to.Position != topic.Latest:
		to.Position, _ = to.Position.SplitFailoverEpoch()
	}
	return to, nil
}

func (h *subscriptionHandlers) scope(r *request) (ops.Scope, error) {
	return h.findScope(r)
}
