package drill

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strconv"
	"strings"

	"github.com/geminga-mq/geminga/testbed/internal/judge"
	"github.com/geminga-mq/geminga/testbed/internal/plan"
	"github.com/geminga-mq/geminga/testbed/internal/poll"
	"github.com/geminga-mq/geminga/testbed/internal/workload"
)

const (
	// ofTopic starts the name of a global policy of the first topic. Other names are the namespace's.
	ofTopic = "the topic's "
	// whole stands for all of the namespace's policies at once.
	whole = "the namespace"

	// compactionThreshold has the compacted topic compacted every few seconds.
	compactionThreshold = 32 << 10
)

// namespace makes the admin calls about the drill's namespace and its topics, and remembers which policies it has set.
type namespace struct {
	admin   admin
	name    string
	regions []string
	changes []judge.Change
	round   int // of changes
}

func (ns *namespace) policyPath(name string) string {
	if policy, ok := strings.CutPrefix(name, ofTopic); ok {
		return ns.topicPolicyPath(workload.Ordered, policy)
	} else if name == whole {
		return "/admin/v2/namespaces/" + ns.name
	}
	return "/admin/v2/namespaces/" + ns.name + "/" + name
}

func (ns *namespace) topicPath(topic string) string {
	return "/admin/v2/persistent/" + ns.name + "/" + topic
}

func (ns *namespace) topicPolicyPath(topic, policy string) string {
	return ns.topicPath(topic) + "/" + policy + "?isGlobal=true"
}

// setPolicies has producers' resends dropped, and every message but the trimmed topic's kept until it has been read back.
func (ns *namespace) setPolicies(ctx context.Context, p *plan.Plan, trims bool) error {
	retention := func(limit int) any {
		return map[string]int{"retentionTimeInMinutes": limit, "retentionSizeInMB": limit}
	}
	values := map[string]any{ns.policyPath("deduplication"): true, ns.policyPath("retention"): retention(-1)}
	if p.RemoteAcks > 0 {
		values[ns.policyPath("remoteAcks")] = p.RemoteAcks
	}
	if trims {
		if err := ns.createTopic(ctx, workload.Trimmed); err != nil {
			return err
		}
		values[ns.topicPolicyPath(workload.Trimmed, "retention")] = retention(0)
	}
	if p.Runs(plan.Compaction) {
		// The threshold comes first, since it alone keeps what is yet to be compacted.
		threshold := ns.setter(ctx, ns.regions[0], ns.topicPolicyPath(workload.Compacted, "compactionThreshold"), compactionThreshold)
		if err := cmp.Or(ns.createTopic(ctx, workload.Compacted), poll.Until(ctx, setupTimeout, pollInterval, threshold)); err != nil {
			return err
		}
		values[ns.topicPolicyPath(workload.Compacted, "retention")] = retention(0)
	}
	if p.Automatic() {
		if err := ns.createTopic(ctx, workload.Probed); err != nil {
			return err
		}
		// Under remoteAcks a region that is cut off would give no receipt, even if it went on serving.
		values[ns.topicPolicyPath(workload.Probed, "remoteAcks")] = 0
		values[ns.policyPath(autoFailoverPolicy)] = map[string]any{"regions": p.AutoFailover, "afterSeconds": p.AfterSeconds}
	}
	for path, value := range values {
		if err := poll.Until(ctx, setupTimeout, pollInterval, ns.setter(ctx, ns.regions[0], path, value)); err != nil {
			return err
		}
	}
	return poll.Until(ctx, setupTimeout, pollInterval, func() error { return ns.agreed(ctx) })
}

func (ns *namespace) createTopic(ctx context.Context, topic string) error {
	return poll.Until(ctx, setupTimeout, pollInterval, func() error {
		return unless(ns.admin.call(ctx, ns.regions[0], http.MethodPut, ns.topicPath(topic), nil, nil), http.StatusConflict)
	})
}

func (ns *namespace) setter(ctx context.Context, region, path string, value any) func() error {
	return func() error { return ns.admin.call(ctx, region, http.MethodPost, path, value, nil) }
}

func (ns *namespace) changePolicy(ctx context.Context, step plan.Step) error {
	region, name := step.Words[0], step.Words[1]
	if step.Verb == "topic-policy" {
		name = ofTopic + name
	}
	value, _ := strconv.Atoi(step.Words[2]) // the plan has checked it
	if err := ns.admin.retry(ctx, ns.setter(ctx, region, ns.policyPath(name), value)); err != nil {
		return err
	}
	ns.changes = append(ns.changes, judge.Change{Policy: name, Region: region, Value: strconv.Itoa(value), Round: ns.round})
	return nil
}

// readPolicies leaves out a region that does not answer.
func (ns *namespace) readPolicies(ctx context.Context) map[string]map[string]string {
	policies := map[string]map[string]string{whole: {}}
	for _, change := range ns.changes {
		policies[change.Policy] = map[string]string{}
	}
	for name, values := range policies {
		for _, region := range ns.regions {
			var value string
			if ns.admin.call(ctx, region, http.MethodGet, ns.policyPath(name), nil, &value) == nil {
				values[region] = value
			}
		}
	}
	dropUnsetNewKeys(policies[whole])
	return policies
}

// dropUnsetNewKeys rewrites each region's JSON object without the keys that it leaves unset and another region lacks.
// During an upgrade, the newer release shows policies that the older does not know.
func dropUnsetNewKeys(texts map[string]string) {
	objects, shownBy := map[string]map[string]json.RawMessage{}, map[string]int{}
	for region, text := range texts {
		var object map[string]json.RawMessage
		if json.Unmarshal([]byte(text), &object) != nil {
			return // the texts are compared as they are
		}
		objects[region] = object
		for key := range object {
			shownBy[key]++
		}
	}
	for region, object := range objects {
		maps.DeleteFunc(object, func(key string, value json.RawMessage) bool {
			return shownBy[key] < len(objects) && slices.Contains([]string{"null", "false", "{}", "[]"}, string(value))
		})
		text, _ := json.Marshal(object) // it has just been JSON
		texts[region] = string(text)
	}
}

// awaitAgreement ends a round of changes: whatever is set after it must win over all that came before.
func (ns *namespace) awaitAgreement(ctx context.Context) error {
	ns.round++
	return ns.admin.retry(ctx, func() error { return ns.agreed(ctx) })
}

func (ns *namespace) agreed(ctx context.Context) error {
	for name, values := range ns.readPolicies(ctx) {
		if len(values) < len(ns.regions) || len(slices.Compact(slices.Collect(maps.Values(values)))) > 1 {
			return fmt.Errorf("the regions do not agree on %s: %v", name, values)
		}
	}
	return nil
}

// compact asks for a compaction unless it has, and says why that has not succeeded yet.
func (ns *namespace) compact(ctx context.Context, region string, asked map[string]bool) error {
	path := ns.topicPath(workload.Compacted) + "/compaction"
	if !asked[region] {
		if err := ns.caughtUp(ctx, workload.Compacted); err != nil {
			return err
		}
		if err := ns.admin.call(ctx, region, http.MethodPut, path, nil, nil); err != nil {
			return err
		}
		asked[region] = true
	}
	var compaction struct{ Status, LastError string }
	if err := ns.admin.call(ctx, region, http.MethodGet, path, nil, &compaction); err != nil || compaction.Status == "SUCCESS" {
		return err
	}
	asked[region] = compaction.Status == "RUNNING"
	return fmt.Errorf("its status is %s %s", compaction.Status, compaction.LastError)
}

// caughtUp says which region has entries of a topic that a peer lacks.
func (ns *namespace) caughtUp(ctx context.Context, topic string) error {
	for _, region := range ns.regions {
		var stats struct {
			Replication map[string]struct{ ReplicationBacklog, RelayBacklog int64 }
		}
		if err := ns.admin.call(ctx, region, http.MethodGet, ns.topicPath(topic)+"/stats", nil, &stats); err != nil {
			return err
		}
		for peer, lag := range stats.Replication {
			if lag.ReplicationBacklog+lag.RelayBacklog > 0 {
				return fmt.Errorf("%s has entries that %s lacks", region, peer)
			}
		}
	}
	return nil
}

// readBacklogs leaves out a region that does not answer.
func (ns *namespace) readBacklogs(ctx context.Context, logs []judge.Log) map[string]int64 {
	backlogs := map[string]int64{}
	for _, log := range logs {
		var stats struct {
			Subscriptions map[string]struct{ MsgBacklog int64 }
		}
		if !log.Compacted || ns.admin.call(ctx, log.Region, http.MethodGet, ns.topicPath(log.Topic)+"/stats", nil, &stats) != nil {
			continue
		}
		if subscription, ok := stats.Subscriptions[workload.CompactedSubscription]; ok {
			backlogs[log.Region] = subscription.MsgBacklog
		}
	}
	return backlogs
}

// unloadClients unloads each topic to which clients of a region are attached in the host, so that they
// look it up again. It succeeds once it finds none.
func (ns *namespace) unloadClients(ctx context.Context, of, host string) (found error) {
	for _, topic := range []string{workload.Ordered, workload.Shared, workload.Trimmed, workload.Compacted} {
		var stats struct {
			Publishers    []struct{ ProducerName string }
			Subscriptions map[string]struct {
				Consumers []struct{ ConsumerName string }
			}
		}
		if err := unless(ns.admin.call(ctx, host, http.MethodGet, ns.topicPath(topic)+"/stats", nil, &stats), http.StatusNotFound); err != nil {
			return err
		}
		attached := false
		for _, p := range stats.Publishers {
			attached = attached || strings.HasPrefix(p.ProducerName, of+"/")
		}
		for _, subscription := range stats.Subscriptions {
			for _, c := range subscription.Consumers {
				attached = attached || strings.HasPrefix(c.ConsumerName, of+"/")
			}
		}
		if !attached {
			continue
		}
		if err := ns.admin.call(ctx, host, http.MethodPut, ns.topicPath(topic)+"/unload", nil, nil); err != nil {
			return err
		}
		found = fmt.Errorf("clients of %s are attached to %s in %s", of, topic, host)
	}
	return found
}
