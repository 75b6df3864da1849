// Package binary is the frontend for Pulsar's binary protocol.
//
// A [Server] accepts connections, and serves each with a client, which has two goroutines: one reads commands and hands
// them to the client's parts, and the other writes what the outbox has queued. The parts each own their state and lock:
//
//   - conn is the socket, with its outbox and its keep-alive.
//   - session says who the client is and what it may do.
//   - intake reserves memory for what is read.
//   - requestRunner gives a command that may wait for I/O a goroutine of its own.
//   - producerTable and consumerTable hold the connection's ends of each topic.Producer and topic.Consumer.
//   - topicLister lists and watches the topics of namespaces.
//   - scalableTopics gives the v5 client API its layouts, and its consumers their shares of a group.
//   - relay carries the producers and consumers of other brokers' topics, with an upstream to each of those brokers.
//
// There is a file for each family of commands, which also says how the stock clients differ.
//
// These hold throughout:
//
//   - Every command that names a topic or namespace is authorized first. A producer or consumer is closed when it
//     loses its permission.
//   - A producer's sends are answered in order.
//   - Queuing a frame never blocks, so packages topic and dispatch can do it with their locks held.
//   - Memory is bounded. A fairBudget limits what has been read and is not yet durable, and the creditPool limits
//     what waits to be written. When either is used up, the socket is not read or nothing more is delivered.
//   - A temporary error is sent with a code that clients retry (see errors.go).
package binary
