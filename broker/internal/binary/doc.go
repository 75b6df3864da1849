// Package binary is the frontend for Pulsar's binary protocol.
//
// A [Server] accepts connections. Each is a conn, which has two goroutines: one reads and handles commands, and the
// other writes what its outbox has queued. A command that may wait for I/O gets a goroutine of its own (runAsync). A
// producer is the connection's end of a topic.Producer, and a consumer that of a topic.Consumer. There is a file for
// each family of commands, which also says how the stock clients differ.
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
