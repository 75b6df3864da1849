package drill

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strconv"
	"strings"

	"github.com/geminga-mq/geminga/testbed/internal/judge"
	"github.com/geminga-mq/geminga/testbed/internal/plan"
	"github.com/geminga-mq/geminga/testbed/internal/workload"
)

// How a drill sets and reads the deployment's policies, and asks after its ledgers.

const (
	// ofTopic starts the name of a global policy of the first topic. Other names are the namespace's.
	ofTopic = "the topic's "
	// whole stands for all of the namespace's policies at once.
	whole = "the namespace"

	// compactionThreshold has the compacted topic compacted every few seconds.
	compactionThreshold = 32 << 10
	// wantedCopies is how many a ledger has by default, in a region with that many bookies.
	wantedCopies = 3
)

func (e *exercise) policyPath(name string) string {
	if policy, ok := strings.CutPrefix(name, ofTopic); ok {
		return e.topicPolicyPath(workload.Ordered, policy)
	} else if name == whole {
		return "/admin/v2/namespaces/" + e.namespace
	}
	return "/admin/v2/namespaces/" + e.namespace + "/" + name
}

func (e *exercise) topicPath(topic string) string {
	return "/admin/v2/persistent/" + e.namespace + "/" + topic
}

func (e *exercise) topicPolicyPath(topic, policy string) string {
	return e.topicPath(topic) + "/" + policy + "?isGlobal=true"
}

// setPolicies has producers' resends dropped, and every message but the trimmed topic's kept until it has been read back.
func (e *exercise) setPolicies(ctx context.Context) error {
	retention := func(limit int) any {
		return map[string]int{"retentionTimeInMinutes": limit, "retentionSizeInMB": limit}
	}
	values := map[string]any{e.policyPath("deduplication"): true, e.policyPath("retention"): retention(-1)}
	if e.plan.RemoteAcks > 0 {
		values[e.policyPath("remoteAcks")] = e.plan.RemoteAcks
	}
	if e.site != nil {
		if err := e.createTopic(ctx, workload.Trimmed); err != nil {
			return err
		}
		values[e.topicPolicyPath(workload.Trimmed, "retention")] = retention(0)
	}
	if e.plan.Runs(plan.Compaction) {
		// The threshold comes first, since it alone keeps what is yet to be compacted.
		threshold := e.setter(ctx, e.plan.Regions[0], e.topicPolicyPath(workload.Compacted, "compactionThreshold"), compactionThreshold)
		if err := cmp.Or(e.createTopic(ctx, workload.Compacted), eventually(ctx, setupTimeout, threshold)); err != nil {
			return err
		}
		values[e.topicPolicyPath(workload.Compacted, "retention")] = retention(0)
	}
	if e.plan.Automatic() {
		if err := e.createTopic(ctx, workload.Probed); err != nil {
			return err
		}
		// Under remoteAcks a region that is cut off would give no receipt, even if it went on serving.
		values[e.topicPolicyPath(workload.Probed, "remoteAcks")] = 0
		values[e.policyPath(autoFailoverPolicy)] = map[string]any{"regions": e.plan.AutoFailover, "afterSeconds": e.plan.AfterSeconds}
	}
	for path, value := range values {
		if err := eventually(ctx, setupTimeout, e.setter(ctx, e.plan.Regions[0], path, value)); err != nil {
			return err
		}
	}
	return eventually(ctx, setupTimeout, func() error { return e.agreed(ctx) })
}

func (e *exercise) createTopic(ctx context.Context, topic string) error {
	return eventually(ctx, setupTimeout, func() error {
		err := e.admin.call(ctx, e.plan.Regions[0], http.MethodPut, e.topicPath(topic), nil, nil)
		if hasStatus(err, http.StatusConflict) {
			return nil
		}
		return err
	})
}

func (e *exercise) setter(ctx context.Context, region, path string, value any) func() error {
	return func() error { return e.admin.call(ctx, region, http.MethodPost, path, value, nil) }
}

func (e *exercise) changePolicy(ctx context.Context, step plan.Step) error {
	region, name := step.Words[0], step.Words[1]
	if step.Verb == "topic-policy" {
		name = ofTopic + name
	}
	value, _ := strconv.Atoi(step.Words[2]) // the plan has checked it
	if err := e.eventually(ctx, e.setter(ctx, region, e.policyPath(name), value)); err != nil {
		return err
	}
	e.history.Changes = append(e.history.Changes, judge.Change{Policy: name, Region: region, Value: strconv.Itoa(value), Round: e.round})
	return nil
}

// readPolicies leaves out a region that does not answer.
func (e *exercise) readPolicies(ctx context.Context) map[string]map[string]string {
	policies := map[string]map[string]string{whole: {}}
	for _, change := range e.history.Changes {
		policies[change.Policy] = map[string]string{}
	}
	for name, values := range policies {
		for _, region := range e.plan.Regions {
			var value string
			if e.admin.call(ctx, region, http.MethodGet, e.policyPath(name), nil, &value) == nil {
				values[region] = value
			}
		}
	}
	return policies
}

// awaitAgreement ends a round of changes: whatever is set after it must win over all that came before.
func (e *exercise) awaitAgreement(ctx context.Context) error {
	e.round++
	return e.eventually(ctx, func() error { return e.agreed(ctx) })
}

func (e *exercise) agreed(ctx context.Context) error {
	for name, values := range e.readPolicies(ctx) {
		if len(values) < len(e.plan.Regions) || len(slices.Compact(slices.Collect(maps.Values(values)))) > 1 {
			return fmt.Errorf("the regions do not agree on %s: %v", name, values)
		}
	}
	return nil
}

type ledgerInfo struct {
	ID, Bytes       int64
	State           string
	Members         []string
	UnderReplicated *bool
	Metadata        map[string]string
}

// of reports whether the ledger holds a topic's messages.
func (l ledgerInfo) of(namespace, topic string) bool {
	return l.Metadata["pulsar/managed-ledger"] == namespace+"/persistent/"+topic && l.Metadata["pulsar/cursor"] == ""
}

// lacksCopies counts the region's bookies among the members, whatever number the ledger itself is content with.
func (l ledgerInfo) lacksCopies(bookies []string) bool {
	members := slices.DeleteFunc(slices.Clone(bookies), func(name string) bool { return !slices.Contains(l.Members, name) })
	return l.UnderReplicated == nil || *l.UnderReplicated || len(members) < min(len(bookies), wantedCopies)
}

// readLedgers returns, by region, the ledgers that lack a copy, and those of the trimmed topic that should have
// gone or been closed. On another's deployment, only the drill's count. A list without the first topic is no answer.
func (e *exercise) readLedgers(ctx context.Context) (lacking, untrimmed map[string][]int64) {
	lacking, untrimmed = map[string][]int64{}, map[string][]int64{}
	for _, region := range e.plan.Regions {
		var ledgers []ledgerInfo
		bookies, err := e.bookies(ctx, region)
		if err != nil || e.admin.call(ctx, region, http.MethodGet, "/geminga/v1/ledgers", nil, &ledgers) != nil ||
			!slices.ContainsFunc(ledgers, func(l ledgerInfo) bool { return l.of(e.namespace, workload.Ordered) }) {
			continue
		}
		lacking[region] = []int64{}
		var troubles []string
		// A region keeps what a peer has in its open ledger, which may begin anywhere in the last ledgerSize of the topic.
		overlap, later := int64(min(len(e.plan.Regions)-1, 1))*ledgerSize*5/4, int64(0)
		slices.SortFunc(ledgers, func(a, b ledgerInfo) int { return cmp.Compare(b.ID, a.ID) })
		for _, l := range ledgers {
			if e.site == nil && !strings.HasPrefix(l.Metadata["pulsar/managed-ledger"], e.namespace+"/") {
				continue
			}
			if l.lacksCopies(bookies) {
				lacking[region], troubles = append(lacking[region], l.ID), append(troubles, fmt.Sprintf("ledger %d lacked a copy", l.ID))
			}
			if !l.of(e.namespace, workload.Trimmed) {
				continue
			}
			if l.State != "OPEN" && later >= overlap || l.Bytes > 2*ledgerSize {
				untrimmed[region] = append(untrimmed[region], l.ID)
			}
			later += l.Bytes
		}
		e.ledgerTroubles.observe(region, troubles, e.load.Now())
	}
	return lacking, untrimmed
}

// bookies names a region's. Only of another's deployment does the drill have to ask.
func (e *exercise) bookies(ctx context.Context, region string) (names []string, err error) {
	if e.site != nil {
		return e.site.names(func(n *node) bool { return n.Region == region && !n.unlisted }), nil
	}
	var nodes []struct {
		Name   string
		Bookie bool
	}
	err = e.admin.call(ctx, region, http.MethodGet, "/geminga/v1/nodes", nil, &nodes)
	for _, n := range nodes {
		if n.Bookie {
			names = append(names, n.Name)
		}
	}
	return names, err
}

func (e *exercise) awaitRepair(ctx context.Context) error {
	defer e.ledgerTroubles.end()
	return e.eventually(ctx, func() (err error) {
		lacking, _ := e.readLedgers(ctx)
		for _, region := range e.plan.Regions {
			if ids, answered := lacking[region]; !answered {
				err = errors.Join(err, fmt.Errorf("%s does not list its ledgers", region))
			} else if len(ids) > 0 {
				err = errors.Join(err, fmt.Errorf("%s has under-replicated ledgers: %v", region, ids))
			}
		}
		return err
	})
}
