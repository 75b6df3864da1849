// Package topic serves one loaded topic: its producers, subscriptions and receipts. It knows nothing of sockets, the
// catalog or who owns what. [New] builds a [Topic] from a storage.Log and an [Env], and [Topic.Apply] gives it its rules.
//
// A topic has these parts, each with its own state and lock:
//
//   - [Producers] admits each [Producer], decides who has exclusive access, and holds receipts back for peers.
//   - [Subscriptions] makes, moves and deletes each [Subscription], which a [Consumer] joins.
//   - backlog applies time to live and the backlog quotas.
//   - [Messages] finds entries by id, time or index. It has no state.
//
// These hold throughout:
//
//   - A topic takes no clients and no copies until its rules have been applied.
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
//  1. registry: Registry.checking (a round of checks), or else Registry.creating (a namespace's topic limit) and then
//     policySync.lock (a bundle's first load). stats: Collector.mu. binary: topicLister.listing. geo: the receiver's
//     mu, which waits for the handlers once a sender's queue is full.
//  2. events: policyCache.applying.
//  3. registry: topicHandle.resolveMu.
//  4. Topic.applyMu and Subscriptions.changeLock.
//  5. replicator: Topic.peersMu and Topic.appendMu. events: PolicyLog.logLock. messageid: Topic.saving. compaction:
//     Scheduler.mu. Here: exclusiveAccess.saving.
//  6. storage: Losses.restoring, then logEnv.housekeeping, then Cursor.saving, then logRecords.mu.
//
// The rest guard state in memory:
//
//  7. Producers.mu, then Subscriptions.mu. Also Producer.mu, deduplicator.mu and peerRates.mu.
//  8. dispatch: Subscription.mu.
//  9. replicator: Topic.mu, or else Subscriptions.mu and then a replicatedSubscription's lock. messageid: Topic.mu.
//  10. storage: logEnv.mu, then Cursor.mu. binary: one idTable.mu (producers, consumers or watchers) or session.mu,
//     then outbox.mu, then creditPool.mu.
//  11. losses: Service.mu, then registry's Registry.mu. Also receipts.mu, subscribeAttempts.mu, binary's fairBudget.mu,
//     the replicator's Service.mu and mailboxMu, messageid's Regions.mu, and each mu in packages rules, quota, directory,
//     forwarder, schema and home. events: PolicyLog.mu, or else Service.mu and then policyCache.mu.
//  12. The locks inside shared services, which do not call back with them held: the catalog, sending on a link, memory
//     accounts, throttles, meters, the scan list and task groups.
//
// Some calls run callbacks on the caller's goroutine, and so take more locks than they seem to:
//
//   - storage.Appender.Append may complete earlier appends. That runs Producer.onAppended and Topic.Appended, which take
//     the locks from level 7 on.
//   - A call that updates the replicator (Notify, SetPeers, SetLocalList, CaughtUp, Close) may append a gap or run
//     Producers.sendReceipts, with the same effect.
//   - Producer.Evict and Producer.Close take Producers.mu, and so may Producer.unlockAndDrain once it has unlocked.
//   - The Alive method of a sink waits for the client, and may close its producers and consumers.
//
// So none of those may be called with a lock of level 7 or above held. The other methods of a [ProducerSink] or a
// dispatch.Sink may be called with such locks held, and so must not call back into either package.
package topic
