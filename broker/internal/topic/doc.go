// Package topic serves the topics that this node owns: their producers, subscriptions, policies and statistics. It
// knows nothing of sockets or HTTP.
//
// The [Registry] finds the owner of any topic, and loads the topics of this node's bundles. It resolves the catalog and
// each topic's own policies into immutable rules, and runs the periodic checks for all topics. A [Topic] ties a
// storage.Log to its replicator.Topic, its [Producer] values and its subscriptions. Each subscription is a
// dispatch.Subscription on a cursor, and a [Consumer] is one of its members.
//
// These hold throughout:
//
//   - A topic name has one topicHandle on a node at a time, and so one open log.
//   - A topic takes no clients and no copies until its policies have been applied.
//   - Every send of a producer is completed exactly once, in order. A receipt means that the entry is durable here, and
//     in as many peer regions as the policy remoteAcks asks for.
//   - An idle topic has no goroutine or timer.
//
// # Lock order
//
// This is the order of the locks on a topic's paths, across packages. A goroutine that holds one may take only locks
// with a higher number. Locks that share a number are never held together, except where "then" gives their order.
//
// The first levels serialise whole operations, and may be held while waiting for I/O or for another goroutine:
//
//  1. enforcer.checking (a round of checks) and collector.mu (a scrape). enforcer.creating (a namespace's topic
//     limit), then policySync.lock (a bundle's first load). geo: the receiver's mu, under which handlers run.
//  2. events: policyCache.applying.
//  3. topicHandle.resolveMu.
//  4. Topic.policyMu and Topic.subscriptionLock.
//  5. replicator: Topic.peersMu and Topic.appendMu. events: PolicyLog.logLock. messageid: Topic.saving. Here:
//     exclusiveAccess.saving and compactor.mu.
//
// The rest guard state in memory:
//
//  6. Topic.mu, Topic.ratesMu, Producer.mu and deduplicator.mu.
//  7. dispatch: Subscription.mu.
//  8. replicator: Topic.mu, or else Subscriptions.mu and then a replicatedSubscription's lock. messageid: Topic.mu.
//  9. storage: Log.mu, then Cursor.mu. binary: conn.mu, then outbox.mu, then creditPool.mu.
//  10. Losses.mu, then Registry.mu. Also footprint.mu, receipts.mu, tenantQuotas.mu, subscribeAttempts.mu,
//     forwarder.mu and Listing.mu, binary's fairBudget.mu, the replicator's Service.mu and mailboxMu, messageid's
//     Regions.mu, and each mu in packages schema and home. events: PolicyLog.mu, or else Service.mu and then
//     policyCache.mu.
//  11. The locks inside shared services, which do not call back with them held: the catalog, sending on a link, memory
//     accounts, throttles, meters, the scan list and task groups.
//
// Storage has locks of its own for writes that wait for I/O, such as a cursor's save or a trim. They come between
// levels 5 and 6, and storage.Log gives their order.
//
// Some calls run callbacks on the caller's goroutine, and so take more locks than they seem to:
//
//   - storage.Appender.Append may complete earlier appends. That runs Producer.onAppended and Topic.appended, which take
//     the locks from level 6 on.
//   - A call that updates the replicator (Notify, SetPeers, SetLocalList, CaughtUp, Close) may append a gap or run
//     Topic.sendReceipts, with the same effect.
//   - Producer.Evict and Producer.Close take Topic.mu, and so may Producer.unlockAndDrain once it has unlocked.
//   - The Alive method of a sink waits for the client, and may close its producers and consumers.
//
// So none of those may be called with a lock of level 6 or above held. The other methods of a [ProducerSink] or a
// dispatch.Sink may be called with such locks held, and so must not call back into either package.
package topic
