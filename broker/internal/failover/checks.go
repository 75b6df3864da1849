package failover

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/geminga-mq/geminga/broker/internal/topic"
	"github.com/geminga-mq/geminga/policy"
)

// Result is the verdict of a check.
type Result string

// Only a check that has failed stops a move.
const (
	Passed  Result = "ok"
	Warning Result = "warning"
	Failed  Result = "failed"
)

// Check is one thing that is looked at before clients are moved.
type Check struct {
	Name   string `json:"name"`
	Result Result `json:"result"`
	Detail string `json:"detail"`
}

func failed(checks []Check) bool {
	return slices.ContainsFunc(checks, func(c Check) bool { return c.Result == Failed })
}

// findings are what one check has found wrong.
type findings struct{ failures, warnings []string }

func (f *findings) fail(format string, args ...any) {
	f.failures = append(f.failures, fmt.Sprintf(format, args...))
}

func (f *findings) warn(format string, args ...any) {
	f.warnings = append(f.warnings, fmt.Sprintf(format, args...))
}

// as returns the check, with the given detail if nothing was found.
func (f *findings) as(name, format string, args ...any) Check {
	const shown = 3
	result, found := Failed, f.failures
	if len(found) == 0 {
		result, found = Warning, f.warnings
	}
	if len(found) == 0 {
		return Check{name, Passed, fmt.Sprintf(format, args...)}
	}
	if found = slices.Compact(slices.Sorted(slices.Values(found))); len(found) > shown {
		found = append(found[:shown], fmt.Sprintf("and %d more", len(found)-shown))
	}
	return Check{name, result, strings.Join(found, "; ")}
}

// several returns a count and its noun.
func several[N int | int64](count N, one, many string) string {
	if count == 1 {
		return "1 " + one
	}
	return fmt.Sprint(count, " ", many)
}

// view is what the regions have said before a move.
type view struct {
	policy.Move
	regions        [2]policy.Region // the source and the target
	source, target answer
	others         map[string]answer
	silent         []string // the other regions that did not answer
	older          bool     // the source or the target has version 1
	moves          int      // the source's count of them
	hasHome        bool     // the namespace has the policy autoFailover
}

func (v view) checks() []Check {
	return []Check{v.link(), v.backlog(), v.history(), v.subscriptions(), v.clients(), v.permissions(), v.schemas(), v.quotas(), v.receipts()}
}

func (v view) link() Check {
	var f findings
	from, to := v.regions[0], v.regions[1]
	for key, urls := range map[string][2]string{
		"brokerServiceUrl": {from.Pulsar, to.Pulsar}, "brokerServiceUrlTls": {from.PulsarTLS, to.PulsarTLS},
		"serviceUrl": {from.HTTP, to.HTTP}, "serviceUrlTls": {from.HTTPS, to.HTTPS},
	} {
		if urls[0] != "" && urls[1] == "" {
			f.fail("cluster %s has no %s to send clients to", v.To, key)
		}
	}
	if to.Pulsar == "" && to.PulsarTLS == "" {
		f.fail("cluster %s has no brokerServiceUrl to send clients to", v.To)
	}
	if v.target.NoMajority {
		f.fail("%s reaches no majority of the regions, and could not serve under policy autoFailover", v.To)
	}
	return f.as("link", "every broker of %s and %s answers", v.From, v.To)
}

func (v view) backlog() Check {
	var f findings
	for name, t := range v.source.Topics {
		switch {
		case !t.Copied && len(t.Clients)+len(t.Subscriptions) > 0:
			f.fail("%s is in use, and not replicated to %s", name, v.To)
		case !t.Copied:
			f.warn("%s is not replicated to %s", name, v.To)
		case t.Waiting != "" && !t.Level:
			f.fail("%s is not being copied: %s", name, t.Waiting)
		}
	}
	return f.as("backlog", "%s has yet to get %s of %s", v.To,
		several(v.source.backlog(), "entry", "entries"), several(len(v.source.Topics), "topic", "topics"))
}

// history finds a subscription whose messages the target has let go of, as it may while it knows of none.
func (v view) history() Check {
	var f findings
	for name, t := range v.source.Topics {
		there := v.target.Topics[name]
		if t.Compacted && !there.Compacted {
			f.warn("%s has not been compacted in %s, which may have dropped the last value of a key", name, v.To)
		}
		for subscription, s := range t.Subscriptions {
			if own, exists := there.Subscriptions[subscription]; !t.Copied || exists && !own.Replicated {
				continue
			}
			for origin, released := range there.Released {
				if released > s.Passed[origin] {
					f.fail("subscription %q of %s has yet to ack messages that %s no longer keeps: let it catch up", subscription, name, v.To)
				}
			}
		}
	}
	return f.as("history", "%s keeps every message that a subscription has yet to ack", v.To)
}

// subscriptions finds one that would be merged with a namesake, whose consumers would then miss messages.
func (v view) subscriptions() Check {
	var f findings
	regions := map[string]answer{}
	maps.Copy(regions, v.others)
	if !v.Back { // on the way back, one that the target has of its own is left alone
		regions[v.To] = v.target
	}
	count, unreplicated := 0, 0
	for name, t := range v.source.Topics {
		for subscription, s := range t.Subscriptions {
			if count++; s.Replicated {
				continue
			}
			unreplicated++
			for region, a := range regions {
				if _, exists := a.Topics[name].Subscriptions[subscription]; exists {
					f.fail("%s and %s each have their own subscription %q of %s: replicate it, or delete one", v.From, region, subscription, name)
				}
			}
		}
	}
	if unreplicated > 0 && len(v.silent) > 0 {
		f.warn("a subscription that is not replicated so far will be merged with any namesake in %s, which did not answer", strings.Join(v.silent, " or "))
	}
	return f.as("subscriptions", "%d will move, %d of them not replicated so far", count, unreplicated)
}

// clients finds those that the target would refuse. Some never try again.
func (v view) clients() Check {
	var f findings
	producers, consumers, readers := 0, 0, 0
	for name, t := range v.source.Topics {
		there := v.target.Topics[name]
		producing := slices.ContainsFunc(there.Clients, func(c topic.Attached) bool { return c.Subscription == "" })
		if t.Terminated && producing && !v.older {
			f.fail("%s is terminated in %s, so the producers that it has in %s would be closed", name, v.From, v.To)
		} else if t.Terminated && !there.Terminated && v.older {
			f.warn("%s is not terminated in %s, where it takes producers and has no end", name, v.To)
		}
		for _, c := range t.Clients {
			switch {
			case c.Subscription == "":
				if producers++; c.Sole && there.Legacy.Epoch > t.Legacy.Epoch {
					f.fail("%v of %s would be fenced: %s has had exclusive producers of its own", c, name, v.To)
				}
			case c.Reader && !v.older:
				consumers++
				continue
			case c.Reader:
				readers++
				continue
			default:
				consumers++
			}
			if i := slices.IndexFunc(there.Clients, c.Clashes); i >= 0 {
				f.fail("%v of %s cannot attach beside %v in %s", c, name, there.Clients[i], v.To)
			}
		}
	}
	if v.older && v.moves >= policy.MaxMoves {
		f.fail("message ids of version 1 have room for no further move, so consumers would drop messages: run `geminga upgrade finalize` in both regions")
	}
	if readers > 0 {
		f.warn("%s will be closed, and must start again from a time or an end: message ids hold only in %s", several(readers, "reader", "readers"), v.From)
	}
	attached := several(producers, "producer", "producers") + " and " + several(consumers, "consumer", "consumers")
	if v.Back && !v.hasHome {
		return f.as("clients", "%s will dial their service URL again: those that it leads to %s will move, and the others stay", attached, v.To)
	}
	return f.as("clients", "%s will move", attached)
}

func (v view) permissions() Check {
	var f findings
	for _, reason := range v.target.Unwelcome {
		f.fail("%s would refuse some clients: %s", v.To, reason)
	}
	for _, key := range v.source.KeyPrints {
		if len(v.target.KeyPrints) > 0 && !slices.Contains(v.target.KeyPrints, key) {
			f.warn("%s checks tokens with a key that %s lacks", v.From, v.To)
		}
	}
	return f.as("permissions", "%s lets in every client that is attached", v.To)
}

func (v view) schemas() Check {
	var f findings
	for name, t := range v.source.Topics {
		// With a backlog, a schema may be on its way ahead of its messages.
		lacking := slices.ContainsFunc(t.Schemas, func(version int64) bool { return !slices.Contains(v.target.Topics[name].Schemas, version) })
		if t.Copied && lacking && t.Level {
			f.fail("%s lacks a schema of %s", v.To, name)
		}
	}
	return f.as("schemas", "%s has every schema, or is being sent it", v.To)
}

func (v view) quotas() Check {
	var f findings
	for name, t := range v.source.Topics {
		there := v.target.Topics[name]
		if there.Refusal != "" && t.Refusal == "" {
			f.fail("%s takes no producers: %s", v.To, there.Refusal)
		}
		if reason := there.Room.Exceeded(slices.Concat(t.Clients, there.Clients)); reason != "" {
			f.fail("%s in %s %s", name, v.To, reason)
		}
	}
	return f.as("quotas", "no quota or limit of %s stands in the way", v.To)
}

// receipts finds a topic whose policy remoteAcks would hold up the move, or its producers afterwards.
func (v view) receipts() Check {
	var f findings
	for name, t := range v.source.Topics {
		there := v.target.Topics[name]
		stalled := len(t.Reachable) < t.RemoteAcks
		switch {
		case stalled && t.Unconfirmed:
			f.fail("%s has messages that wait for the %d regions of policy remoteAcks: mend a peer, or lower the policy", name, t.RemoteAcks)
		case !stalled && len(there.Reachable) < there.RemoteAcks:
			f.fail("%s would get no receipts in %s, which reaches %d of the %d regions of policy remoteAcks", name, v.To, len(there.Reachable), there.RemoteAcks)
		case needs(there, v.From):
			f.warn("under policy remoteAcks, %s gives receipts only while %s is up", v.To, v.From)
		}
	}
	return f.as("receipts", "policy remoteAcks holds nothing up")
}

// needs reports whether a topic has too few peers for its receipts without a region.
func needs(t topic.Standing, region string) bool {
	others := len(t.Reachable)
	if slices.Contains(t.Reachable, region) {
		others--
	}
	return others < t.RemoteAcks
}

// forcedChecks only warn: the source is not asked, and the move goes ahead.
func forcedChecks(m policy.Move, target answer, sourceUp bool) []Check {
	var link, subscriptions, quotas, receipts findings
	if sourceUp {
		link.warn("%s still answers: a move without --force would hand everything over", m.From)
	}
	replicated := 0
	for _, t := range target.Topics {
		replicated += len(slices.DeleteFunc(slices.Collect(maps.Values(t.Subscriptions)), func(s topic.SubscriptionStanding) bool { return !s.Replicated }))
		if t.Refusal != "" {
			quotas.warn("%s takes no producers: %s", m.To, t.Refusal)
		}
		if needs(t, m.From) {
			receipts.warn("%s reaches too few other regions, and gives no receipts until policy remoteAcks is lowered from %d", m.To, t.RemoteAcks)
		}
	}
	subscriptions.warn("only replicated subscriptions resume, of which %s has %d; what %s had not copied waits for its return", m.To, replicated, m.From)
	return []Check{
		link.as("link", "every broker of %s answers", m.To),
		subscriptions.as("subscriptions", ""),
		quotas.as("quotas", "no quota of %s stands in the way", m.To),
		receipts.as("receipts", "policy remoteAcks holds nothing up"),
	}
}

func forcedHome(region string) Check {
	return Check{"majority", Warning, region + " will serve without a majority: if the other regions are only cut off, one of them may serve as well"}
}
