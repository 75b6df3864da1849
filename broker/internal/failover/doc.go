// Package failover moves a namespace's clients from one region, the source, to another, the target.
//
// A planned move has these steps:
//
//  1. Query both regions, and check that the target could serve the clients (checks.go).
//  2. Create the topics in the target, replicate the subscriptions, and wait until little is left to copy.
//  3. Hand over: disconnect the source's clients, and copy the last entries, acks and producer state.
//  4. Redirect the source's lookups to the target, and wait until the target serves.
//
// A forced move queries only the target, and takes only the last step. Automatic failover is decided by the package
// lease; this package reports it, and adds it to the audit.
//
// # Main types
//
//   - [Service] is a broker's part in all moves. [Service.Step] takes an operator's request and returns its progress.
//   - moveStep takes one step, by sending a regionQuery to each region and reading the regionState that comes back.
//   - responder answers those queries, in whichever region they reach.
//   - terminationAnnouncer tells the peers of a topic that is terminated here, so that it stays so after a move.
//   - driver takes the steps of an unfinished move unasked. The Service follows the catalog, and runs one for each.
//
// # Invariants
//
//   - A move's whole state is in the catalog. So any node of any region can take the next step, and a step that was
//     interrupted can be taken again.
//   - A broker answers a query only once its catalog has the same failover state as the sender's.
//   - Either region can end a hand-over alone: the source by cancelling it, and later the target by forcing it. Under the
//     policy autoFailover the target does not, since only a majority may decide that the source is lost.
package failover
