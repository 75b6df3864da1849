// Package admin is the HTTP frontend: Pulsar's admin and lookup API, the WebSocket endpoints, metrics, the console, and
// Geminga's own routes under /geminga/v1.
//
// # Main types
//
//   - [Server] owns the listeners.
//   - A route is a method and a path pattern, the permission that it needs, its handler and its traits. A policy's routes
//     come from its policy.Spec.
//   - A request holds the path's values, the body and the caller. The router matches its route, authorises it, calls the
//     handler and audits a change.
//   - Each resource has a type of handlers, such as topicHandlers, whose method routes is its table. A handler decodes,
//     calls the services and encodes. Work that takes several steps, or must run on a topic's owner, is in package ops.
//
// # Invariants
//
//   - Nothing in a request is ignored in silence. A handler reads the query and the body through its request, and what it
//     has not read is named in a Warning header (package input). Bodies are read as Pulsar reads them (package jackson).
//   - Any node answers any route. A node that is no broker relays the whole request to a broker.
//   - A route that names no permission is refused to everybody.
//   - A change is audited once, by the broker that took it, unless its route says otherwise. It runs to its end even
//     if its caller hangs up, unless it times out or the server stops.
//   - An error's code decides its status (package errcode). What is not implemented answers 501, and so does a body with
//     an unknown key that sets something.
package admin
