// Package dispatch delivers a log's entries to the consumers of a subscription, and applies their acks to its cursor.
// It knows nothing of sockets: a [Consumer] sends through a [Sink].
//
// A [Subscription] serves one cursor. Its core decides which entry goes to which consumer, and has no lock, clock or
// I/O. Its pump is the goroutine that reads the log for the core, and runs only while there is something to deliver.
// Shared and Key_Shared are the "shared modes", in which several consumers receive at a time.
//
// The lock Subscription.mu guards the core, the consumers' state and all that is kept beside them: the memory that acks
// take and the acks of large batches that wait for a read (acks.go), and delays and expiry (delays.go).
//
// These hold throughout:
//
//   - The cursor is the only durable state. Everything else is rebuilt by delivering again from its first unacked entry.
//   - No entry is skipped because it cannot be read or sent. It is tried again, or waits in a waitQueue.
//   - In the shared modes, an entry is pending an ack from one consumer at most.
//   - Under Key_Shared, the unacked entries of a key are with one consumer at a time, unless the consumers have asked
//     for out-of-order delivery.
//   - All chunks of a message go to one consumer, in order.
package dispatch
