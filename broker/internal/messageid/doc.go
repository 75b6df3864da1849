// Package messageid makes the message ids that clients see, and reads those that they send back.
//
// On a topic that has never had a peer, an id is the entry's position. Otherwise it is portable, and has two halves:
//
//   - The entry id holds the entry's key: its origin and sequence number, which any region can look up. An entry with no
//     sequence number, such as a local one, is "unnumbered".
//   - The ledger id holds its order. Stock consumers drop a message whose id is not above one that they have acked
//     cumulatively or sought to, so ids must rise along a log, and from one region to the next.
//
// The order is epoch<<14 + index. The epoch is the number of the entry's ledger, which follows the time, unless the
// consumer's subscription has a higher one. For example, a consumer has had the order 900<<14 + 7 in one region, and
// moves to another, whose ledger has the number 850. That region asks the first for the subscription's highest order,
// gives the subscription the epoch 901, and sends the next entry as 901<<14 + its index there.
//
// # Main types
//
//   - [Regions] is a broker's link to the other regions: their common epoch clock, and the question above.
//   - [Topic] saves its subscriptions' epochs, and finds the [Start] for an id. Its codec turns entries into ids and back.
//   - [Subscription] remembers where a seek put it, and gives each consumer a [View], which makes that consumer's ids.
//
// # Invariants
//
//   - The ids that one consumer is sent never go down, and an epoch is saved before an id that has it is sent.
//   - An id from another region is translated so that nothing is skipped. Repeating nothing comes second.
package messageid
