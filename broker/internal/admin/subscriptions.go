package admin

import (
	"context"
	"math"

	"github.com/geminga-mq/geminga/broker/internal/adminrpc"
	"github.com/geminga-mq/geminga/broker/internal/ops"
	"github.com/geminga-mq/geminga/broker/internal/topic"
	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/storage"
)

// subscriptionHandlers create and delete subscriptions, and move their cursors.
type subscriptionHandlers struct {
	finder
	subscriptions *ops.Subscriptions
}

func (h *subscriptionHandlers) routes() []route {
	named, do := h.findSubscription, h.subscriptions
	all := []route{
		on(ops.SubscriptionsRoute, mayConsume, with(h.findTopic, h.list)),
		on(ops.SubscribeRoute, mayConsume, with(named, h.create), notAudited),
		on(ops.UnsubscribeRoute, mayConsume, with(named, h.delete), auditedForSubscription),
		on(ops.ReplicatedRoute, mayConsume, report(named, h.reader.Replicated)),
		on(ops.SetReplicatedRoute, mayConsume, with(named, h.setReplicated), auditedForSubscription),

		on(post+ops.SubscriptionPath+"/skip/{count}", mayConsume, byNumber(named, do.Skip, "count", "the number of messages", 1), auditedForSubscription, allowedWhenFull),
		on(ops.SkipThroughRoute, mayConsume, with(named, h.skipAll), auditedForSubscription, allowedWhenFull),
		on(ops.ExpireOlderRoute, mayConsume, byNumber(named, do.ExpireOlder, "seconds", "the age in seconds", 0), auditedForSubscription, allowedWhenFull),
		on(ops.ExpireThroughRoute, mayConsume, h.byID(do.ExpireThrough), auditedForSubscription, allowedWhenFull),
		on(ops.ResetToTimeRoute, mayConsume, byNumber(named, do.ResetToTime, "time", "the time in milliseconds", math.MinInt64), auditedForSubscription, allowedWhenFull),
		on(ops.ResetToRoute, mayConsume, h.byID(do.ResetTo), auditedForSubscription, allowedWhenFull),

		// The rest reach subscriptions that a consumer's role may be kept from.
		on(post+ops.TopicPath+"/all_subscription/expireMessages/{seconds}", tenantAdmin,
			byNumber(h.findTopic, do.ExpireOlderInAll, "seconds", "the age in seconds", 0), auditedForSubscription, allowedWhenFull),
	}
	for _, scope := range []string{ops.NamespacePath, ops.NamespacePath + "/{bundle}"} {
		all = append(all,
			on(post+scope+"/clearBacklog", tenantAdmin, h.inScope(do.ClearBacklog), allowedWhenFull),
			on(post+scope+"/clearBacklog/{subscription}", tenantAdmin, h.inScope(do.ClearBacklog), allowedWhenFull),
			on(post+scope+"/unsubscribe/{subscription}", tenantAdmin, h.inScope(do.Unsubscribe), allowedWhenFull))
	}
	return all
}

func (h *subscriptionHandlers) list(r *request, t ops.Topic) (any, error) {
	all, err := h.reader.Subscriptions(r.ctx, r.caller, t)
	return nonNilSlice(all), err
}

func positionObject(p *storage.Position) jsonObject {
	return jsonObject{"ledgerId": &p.Ledger, "entryId": &p.Entry, "partitionIndex": new(int)}
}

func targetObject(to *topic.Target) jsonObject {
	known := positionObject(&to.Position)
	known["batchIndex"], known["excluded"], known["isExcluded"] = &to.BatchIndex, &to.Excluded, &to.Excluded
	return known
}

func (h *subscriptionHandlers) create(r *request, s ops.Subscription) (any, error) {
	start := topic.Latest
	if err := r.decodeObject(positionObject(&start)); err != nil {
		return nil, err
	}
	start, _ = start.SplitFailoverEpoch()
	return nil, h.subscriptions.Create(r.ctx, r.caller, s, start, r.boolQuery("replicated"))
}

func (h *subscriptionHandlers) delete(r *request, s ops.Subscription) (any, error) {
	return nil, h.subscriptions.Delete(r.ctx, r.caller, s, r.boolQuery("force"))
}

func (h *subscriptionHandlers) setReplicated(r *request, s ops.Subscription) (any, error) {
	var replicated bool
	if err := r.decode(&replicated, "true"); err != nil {
		return nil, err
	}
	return nil, h.subscriptions.SetReplicated(r.ctx, r.caller, s, replicated)
}

// skipAll lets another node say where to stop.
func (h *subscriptionHandlers) skipAll(r *request, s ops.Subscription) (any, error) {
	through := topic.Latest
	if r.caller.Forwarded {
		if err := r.decodeObject(positionObject(&through)); err != nil {
			return nil, err
		}
	}
	return nil, h.subscriptions.SkipThrough(r.ctx, r.caller, s, through)
}

// byNumber returns the handler for an operation that takes the whole number which the path has under a key.
func byNumber[T any](find func(*request) (T, error), operation func(context.Context, adminrpc.Caller, T, int64) error, key, what string, least int64) handler {
	return with(find, func(r *request, target T) (any, error) {
		n, err := parseInt(r.pathValues[key], what, least)
		if err != nil {
			return nil, err
		}
		return nil, operation(r.ctx, r.caller, target, n)
	})
}

// byID returns the handler for an operation that takes the message id in the body.
func (h *subscriptionHandlers) byID(move func(context.Context, adminrpc.Caller, ops.Subscription, topic.Target) error) handler {
	return with(h.findSubscription, func(r *request, s ops.Subscription) (any, error) {
		to := topic.Target{Position: storage.Position{Ledger: math.MinInt64, Entry: math.MinInt64}, BatchIndex: -1}
		switch err := r.decodeObject(targetObject(&to)); {
		case err != nil:
			return nil, err
		case to.Position.Ledger < -1 || to.Position.Entry < -1 || to.BatchIndex < -1:
			return nil, errcode.Invalid.Errorf(`this request needs a message id, such as {"ledgerId": 12, "entryId": 3}`)
		case to.Position != topic.Earliest && to.Position != topic.Latest:
			to.Position, _ = to.Position.SplitFailoverEpoch()
		}
		return nil, move(r.ctx, r.caller, s, to)
	})
}

// inScope returns the handler for an operation on a namespace or a bundle. The subscription is empty if the path names none.
func (h *subscriptionHandlers) inScope(operation func(context.Context, adminrpc.Caller, ops.Scope, string) error) handler {
	return func(r *request) (any, error) {
		scope, err := h.findScope(r, errcode.NotFound)
		var subscription string
		if _, named := r.pathValues["subscription"]; named && err == nil {
			subscription, err = r.subscription()
		}
		if err != nil {
			return nil, err
		}
		return nil, operation(r.ctx, r.caller, scope, subscription)
	}
}
