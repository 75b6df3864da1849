package ops

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"regexp"
	"strings"

	"github.com/geminga-mq/geminga/broker/internal/adminrpc"
	"github.com/geminga-mq/geminga/broker/internal/topic"
	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/internal/version"
)

// Patterns of the admin API's paths.
const (
	NamespacePath    = "/admin/v2/namespaces/{tenant}/{namespace}"
	TopicPath        = "/admin/v2/persistent/{tenant}/{namespace}/{topic}"
	SubscriptionPath = TopicPath + "/subscription/{subscription}"
)

// The routes that operations call on other nodes. The admin API serves them from these same declarations. The nodes of
// the last release send and answer them too, so a new one may be called only once the region's version has it.
const (
	CreateTopicRoute   = "PUT " + TopicPath
	DeleteTopicRoute   = "DELETE " + TopicPath
	UnloadTopicRoute   = "PUT " + TopicPath + "/unload"
	TerminateRoute     = "POST " + TopicPath + "/terminate"
	TruncateRoute      = "DELETE " + TopicPath + "/truncate"
	CompactRoute       = "PUT " + TopicPath + "/compaction"
	DropCompactedRoute = "DELETE " + TopicPath + "/compaction"
	GiveUpRoute        = "POST " + TopicPath + "/lostEntries"
	TrimRoute          = "POST " + TopicPath + "/trim"

	StatsRoute          = "GET " + TopicPath + "/stats"
	InternalStatsRoute  = "GET " + TopicPath + "/internalStats"
	CompactionRoute     = "GET " + TopicPath + "/compaction"
	LostEntriesRoute    = "GET " + TopicPath + "/lostEntries"
	SubscriptionsRoute  = "GET " + TopicPath + "/subscriptions"
	ReplicatedRoute     = "GET " + SubscriptionPath + "/replicatedSubscriptionStatus"
	PropertiesRoute     = "GET " + SubscriptionPath + "/properties"
	BacklogSizeRoute    = "PUT " + TopicPath + "/backlogSize"
	AnalyzeBacklogRoute = "POST " + SubscriptionPath + "/analyzeBacklog"

	PeekRoute             = "GET " + SubscriptionPath + "/position/{count}"
	MessageAtRoute        = "GET " + TopicPath + "/ledger/{ledger}/entry/{entry}"
	ExamineRoute          = "GET " + TopicPath + "/examinemessage"
	MessageIDAtRoute      = "GET " + TopicPath + "/messageid/{time}"
	MessageIDByIndexRoute = "GET " + TopicPath + "/getMessageIdByIndex"
	LastMessageIDRoute    = "GET " + TopicPath + "/lastMessageId"
	ScanRoute             = "GET " + TopicPath + "/entries"

	SubscribeRoute     = "PUT " + SubscriptionPath
	UnsubscribeRoute   = "DELETE " + SubscriptionPath
	SetReplicatedRoute = "POST " + SubscriptionPath + "/replicatedSubscriptionStatus"
	SetPropertiesRoute = "PUT " + SubscriptionPath + "/properties"
	SkipThroughRoute   = "POST " + SubscriptionPath + "/skip_all"
	ExpireOlderRoute   = "POST " + SubscriptionPath + "/expireMessages/{seconds}"
	ExpireThroughRoute = "POST " + SubscriptionPath + "/expireMessages"
	ResetToTimeRoute   = "POST " + SubscriptionPath + "/resetcursor/{time}"
	ResetToRoute       = "POST " + SubscriptionPath + "/resetcursor"

	BundlesRoute = "GET " + NamespacePath + "/bundles"
	NodesRoute   = "GET /geminga/v1/nodes"
)

// ownerCall is the request that asks a topic's owner for the same work.
type ownerCall struct {
	route string
	body  any
	// newFeature names what the call is for, if a node of version 1 cannot answer it.
	newFeature string
}

var placeholder = regexp.MustCompile(`\{\w+\}`)

// call fills in the names in braces that follow the topic's own. A string is the name of a subscription, which Pulsar's
// admin API has escaped twice.
func call(route string, values ...any) ownerCall {
	method, rest, _ := strings.Cut(route, TopicPath)
	rest = placeholder.ReplaceAllStringFunc(rest, func(string) string {
		value := values[0]
		values = values[1:]
		if subscription, ok := value.(string); ok {
			return url.PathEscape(names.Escape(subscription))
		}
		return fmt.Sprint(value)
	})
	return ownerCall{route: method + TopicPath + rest}
}

func (c ownerCall) withQuery(format string, args ...any) ownerCall {
	c.route += "?" + fmt.Sprintf(format, args...)
	return c
}

func (c ownerCall) withBody(body any) ownerCall {
	c.body = body
	return c
}

func (c ownerCall) sinceV2(feature string) ownerCall {
	c.newFeature = feature
	return c
}

// on returns the method and the URI of the call for a topic.
func (c ownerCall) on(name names.Topic) string {
	return strings.Replace(c.route, TopicPath, "/admin/v2/"+name.Path(), 1)
}

// atOwner calls here if this node owns the topic, and otherwise forwards the call to the owner. If the topic moves
// meanwhile, it retries at the new owner.
func atOwner[T any](ctx context.Context, o *Options, caller adminrpc.Caller, name names.Topic, c ownerCall, here func() (T, error)) (result T, err error) {
	if c.newFeature != "" {
		if err := version.Require(o.Node.RegionVersion(), version.V2, c.newFeature); err != nil {
			return result, err
		}
	}
	unanswered := false
	err = adminrpc.Retry(ctx, caller, func() error {
		owner, lease, err := o.Ownership.Locate(ctx, name.Namespace.String(), name.String())
		switch {
		case err != nil:
		case lease != nil:
			result, err = here()
		case caller.Forwarded:
			err = fmt.Errorf("topic %s is moving to node %s: try again", name, owner.Name)
		default:
			result, err = adminrpc.Call[T](ctx, o.RPC, caller, owner, c.on(name), c.body)
			unanswered = unanswered || errors.Is(err, adminrpc.ErrNoAnswer)
		}
		return err
	})
	// An owner may have done the work and died before it could say so.
	if method, _, _ := strings.Cut(c.route, " "); unanswered && method == http.MethodPut {
		err = errcode.Ignore(errcode.Exists, err)
	} else if unanswered && method == http.MethodDelete {
		err = errcode.Ignore(errcode.NotFound, err)
	}
	return result, err
}

// doAtOwner is atOwner for work that has no result.
func doAtOwner(ctx context.Context, o *Options, caller adminrpc.Caller, name names.Topic, c ownerCall, here func() error) error {
	_, err := atOwner(ctx, o, caller, name, c, func() (struct{}, error) { return struct{}{}, here() })
	return err
}

// withTopic is atOwner for work on the open topic.
func withTopic[T any](ctx context.Context, o *Options, caller adminrpc.Caller, name names.Topic, c ownerCall, work func(*topic.Topic) (T, error)) (T, error) {
	return atOwner(ctx, o, caller, name, c, func() (result T, err error) {
		t, err := o.Topics.Open(ctx, name, false)
		if err != nil {
			return result, err
		}
		return work(t)
	})
}

// changeAtOwner is withTopic for work that has no result.
func changeAtOwner(ctx context.Context, o *Options, caller adminrpc.Caller, name names.Topic, c ownerCall, work func(*topic.Topic) error) error {
	_, err := withTopic(ctx, o, caller, name, c, func(t *topic.Topic) (struct{}, error) { return struct{}{}, work(t) })
	return err
}

// withEachLog is withTopic for each of a topic's logs, whose results it returns in order.
func withEachLog[T any](ctx context.Context, o *Options, caller adminrpc.Caller, t Topic, c ownerCall, work func(*topic.Topic) (T, error)) ([]T, error) {
	return tasks.Map(t.Logs(), func(name names.Topic) (T, error) { return withTopic(ctx, o, caller, name, c, work) })
}
