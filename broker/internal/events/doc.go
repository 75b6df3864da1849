// Package events keeps topic policies, as events in each namespace's __change_events topic.
//
// The node that owns that topic has its [PolicyLog], which writes the events and merges them with those of other
// regions. Every node has a [Service], which sends changes to that owner. For each namespace of which the node owns a
// bundle, the Service also follows the PolicyLog by long polling, and keeps the result in a policyCache.
//
// These hold throughout:
//
//   - Events merge policy by policy, on a hybrid logical clock, so neither their order nor repeats matter.
//   - A local event never leaves its region. A global one is replicated to every region that serves the namespace.
//   - [Service.Write] returns only once the owners of the topic have applied the change.
//   - The log is not trimmed beyond the point from which its last snapshot must be replayed.
package events
