package registry

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"time"

	"github.com/geminga-mq/geminga/broker/internal/topic"
	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/internal/words"
	"github.com/geminga-mq/geminga/storage"
)

// maxConcurrentChecks and checkTimeout keep a topic that cannot be read from holding up the others for long.
const maxConcurrentChecks, checkTimeout = 16, 5 * time.Second

// CheckPolicies applies to every topic the policies that depend on time, as of now.
func (r *Registry) CheckPolicies(ctx context.Context, now time.Time) {
	r.checkTopics(ctx, r.Loaded(), now)
}

func (r *Registry) checkTopics(ctx context.Context, topics []*topic.Topic, now time.Time) {
	r.checking.Lock()
	defer r.checking.Unlock()
	for _, t := range topics {
		t.Measure(now)
	}
	due := slices.DeleteFunc(topics, func(t *topic.Topic) bool { return !t.NeedsCheck(now) })
	tasks.Each(due, maxConcurrentChecks, func(t *topic.Topic) {
		ctx, cancel := context.WithTimeout(ctx, checkTimeout)
		defer cancel()
		err := t.Check(ctx, now)
		if t.Rules().Inactive.Delete {
			r.deleteIfInactive(ctx, t, now)
		}
		if err != nil && !t.Closed() {
			r.Logger.Warn("a policy could not be applied, and will be tried again", "topic", t.Name().String(), "error", err)
		}
	})
}

const (
	problemsMethod = "shortages"
	// evictionsShownFor is how long an eviction counts as a problem. A topic's stats keep it for good.
	evictionsShownFor = time.Hour
	maxRefusalsShown  = 10
)

// Problems says, for every broker that answers, what it refuses, has dropped or holds up.
func (r *Registry) Problems(ctx context.Context) []string {
	// A broker that is silent shows as such in other ways, and an older one has nothing to tell.
	others, _ := tasks.Map(r.Node.OtherBrokers(), func(m cluster.Member) (theirs []string, err error) {
		reply, err := r.Node.Call(ctx, m.Name, problemsMethod, nil)
		if err == nil {
			err = json.Unmarshal(reply, &theirs)
		}
		return theirs, err
	})
	all := append(r.ownProblems(), slices.Concat(others...)...)
	slices.Sort(all)
	return slices.Compact(all) // each broker names the same namespaces
}

func (r *Registry) ownProblems() []string {
	refusals := words.Abridged(r.Refusals(), maxRefusalsShown, "namespaces and topics that refuse producers: %d more")
	return slices.Concat(refusals, r.diskShortages(time.Now()), r.memoryShortages(), r.missingKeys())
}

func (r *Registry) missingKeys() (problems []string) {
	if r.UnreachableIssuers == nil {
		return nil
	}
	for _, failure := range r.UnreachableIssuers() {
		problems = append(problems, fmt.Sprintf("node %s refuses an issuer's tokens, since it cannot fetch %s", r.Node.Self().Name, failure))
	}
	slices.Sort(problems)
	return words.Abridged(problems, maxRefusalsShown, "issuers whose keys cannot be fetched: %d more")
}

// Refusals names the namespaces, and this node's topics, that take no producer until an operator acts.
func (r *Registry) Refusals() (problems []string) {
	const format = "%s %s refuses producers: policy remoteAcks is %d, and it has %s; lower the policy, or replicate it to more regions"
	named := map[names.Namespace]bool{}
	for _, n := range r.Catalog.Namespaces.Of(r.Catalog.Tenants.Names()) {
		needed, peers := r.Catalog.Defaults.Inherited(n.Name).RemoteAcks, len(r.Catalog.Namespaces.PeersOf(n.Name, nil, r.Node.Region()))
		if needed != nil && *needed > peers && n.ServedIn(r.Node.Region()) {
			named[n.Name] = true
			problems = append(problems, fmt.Sprintf(format, "namespace", n.Name, *needed, words.Plural(peers, "peer", "peers")))
		}
	}
	for _, handle := range r.openHandles(everyNamespace) {
		if handle.deleteConflict != nil {
			problems = append(problems, handle.deleteConflict.Reason)
		} else if own := handle.topic.Load().Rules(); own.RemoteAcks > len(own.Peers) && !named[handle.name.Namespace] {
			problems = append(problems, fmt.Sprintf(format, "topic", handle.name, own.RemoteAcks, words.Plural(len(own.Peers), "peer", "peers")))
		}
	}
	slices.Sort(problems)
	return problems
}

func (r *Registry) diskShortages(now time.Time) []string {
	var latest *topic.Topic
	var evictions storage.Evictions
	count := 0
	for _, t := range r.Loaded() {
		if e := t.Log().Trimmer.Evictions(); now.Sub(time.UnixMilli(e.Last)) < evictionsShownFor {
			count++
			if e.Last > evictions.Last {
				latest, evictions = t, e
			}
		}
	}
	if count == 0 {
		return nil
	}
	problem := fmt.Sprintf("a disk was nearly full %s ago, and topic %s, which had no subscription, has had its oldest %s evicted",
		now.Sub(time.UnixMilli(evictions.Last)).Round(time.Second), latest.Name(), words.Plural(evictions.Entries, "entry", "entries"))
	if count > 1 {
		problem += fmt.Sprintf("; the same holds for %s of node %s", words.Plural(count-1, "more topic", "more topics"), r.Node.Self().Name)
	}
	return []string{problem}
}

// memoryShortages says what this node refuses or holds up for lack of memory.
func (r *Registry) memoryShortages() (problems []string) {
	var stopped, nameless, paused []string
	for _, t := range r.Loaded() {
		if t.Footprint().GrowthBlocked() != nil {
			stopped = append(stopped, "topic "+t.Name().String())
		} else if t.Footprint().CheckNewProducerName() != nil && t.Rules().Deduplicate {
			nameless = append(nameless, "topic "+t.Name().String())
		}
		for _, sub := range t.Subscriptions().All() {
			if sub.AckState().Paused {
				paused = append(paused, fmt.Sprintf("subscription %q of %s", sub.Cursor().Name(), t.Name()))
			}
		}
	}
	note := func(subjects []string, problem string) {
		if len(subjects) == 0 {
			return
		}
		problem = fmt.Sprintf("%s %s on node %s (memoryBudget)", slices.Min(subjects), problem, r.Node.Self().Name)
		if len(subjects) > 1 {
			problem += fmt.Sprintf("; the same holds for %d more", len(subjects)-1)
		}
		problems = append(problems, problem)
	}
	note(stopped, "takes no messages, because its ledgers and delayed messages take too much memory")
	note(nameless, "takes no producer that is new to deduplication, because its tenant's log state takes too much memory")
	note(paused, "is sent no new messages until its oldest are acked, because its acks take too much memory")
	for _, account := range r.Memory.Topics.NearlyFull() {
		problems = append(problems, fmt.Sprintf("node %s refuses new topics and subscriptions: %v", r.Node.Self().Name, account.Refusal()))
	}
	for _, account := range r.Memory.Metadata.NearlyFull() {
		problems = append(problems, fmt.Sprintf("node %s refuses new namespaces, topics, policies and schemas: %v", r.Node.Self().Name, account.Refusal()))
	}
	return problems
}
