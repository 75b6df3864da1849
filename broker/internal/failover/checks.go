package failover

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/geminga-mq/geminga/broker/adminapi"
	"github.com/geminga-mq/geminga/internal/words"
	"github.com/geminga-mq/geminga/policy"
)

func failed(c adminapi.Check) bool { return c.Result == adminapi.Failed }

type findings struct{ failures, warnings []string }

func (f *findings) fail(format string, args ...any) {
	f.failures = append(f.failures, fmt.Sprintf(format, args...))
}

func (f *findings) warn(format string, args ...any) {
	f.warnings = append(f.warnings, fmt.Sprintf(format, args...))
}

// toCheck returns the check, with the given detail if nothing was found.
func (f *findings) toCheck(name, format string, args ...any) adminapi.Check {
	const shown = 3
	result, found := adminapi.Failed, f.failures
	if len(found) == 0 {
		result, found = adminapi.Warning, f.warnings
	}
	if len(found) == 0 {
		return adminapi.Check{Name: name, Result: adminapi.Passed, Detail: fmt.Sprintf(format, args...)}
	}
	found = words.Abridged(slices.Compact(slices.Sorted(slices.Values(found))), shown, "and %d more")
	return adminapi.Check{Name: name, Result: result, Detail: strings.Join(found, "; ")}
}

// preflight is what the regions reported before a move. The checks are computed from it, with no further calls.
type preflight struct {
	policy.Move
	regions        [2]policy.Region // the source and the target
	source, target regionState
	others         map[string]regionState
	silent         []string // the other regions that did not answer
	hasVersion1    bool     // the source or the target has version 1
	sourceEpoch    int      // the source's failover epoch
	autoFailover   bool     // the namespace has the policy autoFailover
}

func (p preflight) checks() []adminapi.Check {
	return []adminapi.Check{
		p.checkLink(), p.checkBacklog(), p.checkHistory(), p.checkSubscriptions(), p.checkClients(),
		p.checkPermissions(), p.checkSchemas(), p.checkQuotas(), p.checkReceipts(),
	}
}

func (p preflight) checkLink() adminapi.Check {
	var f findings
	from, to := p.regions[0], p.regions[1]
	for key, urls := range map[string][2]string{
		"brokerServiceUrl": {from.Pulsar, to.Pulsar}, "brokerServiceUrlTls": {from.PulsarTLS, to.PulsarTLS},
		"serviceUrl": {from.HTTP, to.HTTP}, "serviceUrlTls": {from.HTTPS, to.HTTPS},
	} {
		if urls[0] != "" && urls[1] == "" {
			f.fail("cluster %s has no %s to send clients to", p.To, key)
		}
	}
	for listener := range from.Listeners {
		if to.Listeners[listener] == "" {
			f.fail("cluster %s has no listener %s to send clients to", p.To, listener)
		}
	}
	if to.Pulsar == "" && to.PulsarTLS == "" {
		f.fail("cluster %s has no brokerServiceUrl to send clients to", p.To)
	}
	if p.target.NoMajority {
		f.fail("%s reaches no majority of the regions, and could not serve under policy autoFailover", p.To)
	}
	return f.toCheck("link", "every broker of %s and %s answers", p.From, p.To)
}

func (p preflight) checkBacklog() adminapi.Check {
	var f findings
	for name, t := range p.source.Topics {
		switch {
		case !t.Replicated && len(t.Clients)+len(t.Subscriptions) > 0:
			f.fail("%s is in use, and not replicated to %s", name, p.To)
		case !t.Replicated:
			f.warn("%s is not replicated to %s", name, p.To)
		case t.heldUp():
			f.fail("%s is not being copied: %s", name, t.Waiting)
		}
	}
	return f.toCheck("backlog", "%s has yet to get %s of %s", p.To,
		words.Plural(p.source.backlog(), "entry", "entries"), words.Plural(len(p.source.Topics), "topic", "topics"))
}

// checkHistory fails if the target has trimmed messages that a subscription has yet to ack. The target may do that
// while it does not know of the subscription.
func (p preflight) checkHistory() adminapi.Check {
	var f findings
	for name, t := range p.source.Topics {
		there := p.target.Topics[name]
		if t.Compacted && !there.Compacted {
			f.warn("%s has not been compacted in %s, which may have dropped the last value of a key", name, p.To)
		}
		for subscription, s := range t.Subscriptions {
			if own, exists := there.Subscriptions[subscription]; !t.Replicated || exists && !own.Replicated {
				continue
			}
			for origin, released := range there.Released {
				if released > s.Passed[origin] {
					f.fail("subscription %q of %s has yet to ack messages that %s no longer keeps: let it catch up", subscription, name, p.To)
				}
			}
		}
	}
	return f.toCheck("history", "%s keeps every message that a subscription has yet to ack", p.To)
}

// checkSubscriptions fails if replicating a subscription would merge it with another region's subscription of the same
// name, whose consumers would then miss messages.
func (p preflight) checkSubscriptions() adminapi.Check {
	var f findings
	regions := map[string]regionState{}
	maps.Copy(regions, p.others)
	if !p.Back { // an undo leaves the target's own subscriptions alone
		regions[p.To] = p.target
	}
	count, unreplicated := 0, 0
	for name, t := range p.source.Topics {
		for subscription, s := range t.Subscriptions {
			count++
			if s.Replicated {
				continue
			}
			unreplicated++
			for region, a := range regions {
				if _, exists := a.Topics[name].Subscriptions[subscription]; exists {
					f.fail("%s and %s each have their own subscription %q of %s: replicate it, or delete one", p.From, region, subscription, name)
				}
			}
		}
	}
	if unreplicated > 0 && len(p.silent) > 0 {
		f.warn("a subscription that is not replicated so far will be merged with any namesake in %s, which did not answer", strings.Join(p.silent, " or "))
	}
	return f.toCheck("subscriptions", "%d will move, %d of them not replicated so far", count, unreplicated)
}

// checkClients fails if the target would refuse an attached client, because some clients never try again.
func (p preflight) checkClients() adminapi.Check {
	var f findings
	producers, consumers, readers := 0, 0, 0
	for name, t := range p.source.Topics {
		there := p.target.Topics[name]
		producing := slices.ContainsFunc(there.Clients, func(c attachedClient) bool { return c.Subscription == "" })
		if t.Terminated && producing && !p.hasVersion1 {
			f.fail("%s is terminated in %s, so the producers that it has in %s would be closed", name, p.From, p.To)
		} else if t.Terminated && !there.Terminated && p.hasVersion1 {
			f.warn("%s is not terminated in %s, where it takes producers and has no end", name, p.To)
		}
		for _, c := range t.Clients {
			switch {
			case c.Subscription == "":
				producers++
				if c.Exclusive && there.ProducerState.Epoch > t.ProducerState.Epoch {
					f.fail("%v of %s would be fenced: %s has had exclusive producers of its own", c, name, p.To)
				}
			case c.Reader && p.hasVersion1:
				readers++
			default:
				consumers++
			}
			if i := slices.IndexFunc(there.Clients, c.ConflictsWith); i >= 0 && !c.Reader {
				f.fail("%v of %s cannot attach beside %v in %s", c, name, there.Clients[i], p.To)
			}
		}
	}
	if p.hasVersion1 && p.sourceEpoch >= policy.MaxFailoverEpoch {
		f.fail("message ids of version 1 have room for no further move, so consumers would drop messages: run `geminga upgrade finalize` in both regions")
	}
	if readers > 0 {
		f.warn("%s will be closed, and must start again from a time or an end: message ids hold only in %s", words.Plural(readers, "reader", "readers"), p.From)
	}
	attached := words.Plural(producers, "producer", "producers") + " and " + words.Plural(consumers, "consumer", "consumers")
	if p.Back && !p.autoFailover {
		return f.toCheck("clients", "%s will dial their service URL again: those that it leads to %s will move, and the others stay", attached, p.To)
	}
	return f.toCheck("clients", "%s will move", attached)
}

func (p preflight) checkPermissions() adminapi.Check {
	var f findings
	for _, reason := range p.target.Unauthorized {
		f.fail("%s would refuse some clients: %s", p.To, reason)
	}
	for _, key := range p.source.KeyFingerprints {
		if len(p.target.KeyFingerprints) > 0 && !slices.Contains(p.target.KeyFingerprints, key) {
			f.warn("%s checks tokens with a key that %s lacks", p.From, p.To)
		}
	}
	return f.toCheck("permissions", "%s lets in every client that is attached", p.To)
}

func (p preflight) checkSchemas() adminapi.Check {
	var f findings
	for name, t := range p.source.Topics {
		// With a backlog, a schema may be on its way ahead of its messages.
		lacking := slices.ContainsFunc(t.Schemas, func(version int64) bool { return !slices.Contains(p.target.Topics[name].Schemas, version) })
		if t.Replicated && lacking && t.CaughtUp {
			f.fail("%s lacks a schema of %s", p.To, name)
		}
	}
	return f.toCheck("schemas", "%s has every schema, or is being sent it", p.To)
}

func (p preflight) checkQuotas() adminapi.Check {
	var f findings
	for name, t := range p.source.Topics {
		there := p.target.Topics[name]
		if there.Refusal != "" && t.Refusal == "" {
			f.fail("%s takes no producers: %s", p.To, there.Refusal)
		}
		if reason := there.Limits.Exceeded(slices.Concat(t.Clients, there.Clients)); reason != "" {
			f.fail("%s in %s %s", name, p.To, reason)
		}
	}
	return f.toCheck("quotas", "no quota or limit of %s stands in the way", p.To)
}

// checkReceipts finds a topic whose policy remoteAcks would hold up the move, or its producers afterwards.
func (p preflight) checkReceipts() adminapi.Check {
	var f findings
	for name, t := range p.source.Topics {
		there := p.target.Topics[name]
		stalled := len(t.Reachable) < t.RemoteAcks
		switch {
		case stalled && t.Unconfirmed:
			f.fail("%s has messages that wait for the %s of policy remoteAcks: mend a peer, or lower the policy", name, words.Plural(t.RemoteAcks, "region", "regions"))
		case !stalled && len(there.Reachable) < there.RemoteAcks:
			f.fail("%s would get no receipts in %s, which reaches %d of the %s of policy remoteAcks", name, p.To, len(there.Reachable), words.Plural(there.RemoteAcks, "region", "regions"))
		case needsRegionForReceipts(there, p.From):
			f.warn("under policy remoteAcks, %s gives receipts only while %s is up", p.To, p.From)
		}
	}
	return f.toCheck("receipts", "policy remoteAcks holds nothing up")
}

// needsRegionForReceipts reports whether a topic has too few peers for its receipts without a region.
func needsRegionForReceipts(t topicStatus, region string) bool {
	others := slices.DeleteFunc(slices.Clone(t.Reachable), func(peer string) bool { return peer == region })
	return len(others) < t.RemoteAcks
}

// forcedChecks only warn: the source is not asked, and the move goes ahead.
func forcedChecks(m policy.Move, target regionState, sourceUp bool) []adminapi.Check {
	var link, subscriptions, quotas, receipts findings
	if sourceUp {
		link.warn("%s still answers: a move without --force would hand everything over", m.From)
	}
	replicated := 0
	for _, t := range target.Topics {
		replicated += len(slices.DeleteFunc(slices.Collect(maps.Values(t.Subscriptions)), func(s subscriptionStatus) bool { return !s.Replicated }))
		if t.Refusal != "" {
			quotas.warn("%s takes no producers: %s", m.To, t.Refusal)
		}
		if needsRegionForReceipts(t, m.From) {
			receipts.warn("%s reaches too few other regions, and gives no receipts until policy remoteAcks is lowered from %d", m.To, t.RemoteAcks)
		}
	}
	subscriptions.warn("only replicated subscriptions resume, of which %s has %d; what %s had not copied waits for its return", m.To, replicated, m.From)
	return []adminapi.Check{
		link.toCheck("link", "every broker of %s answers", m.To),
		subscriptions.toCheck("subscriptions", ""),
		quotas.toCheck("quotas", "no quota of %s stands in the way", m.To),
		receipts.toCheck("receipts", "policy remoteAcks holds nothing up"),
	}
}
