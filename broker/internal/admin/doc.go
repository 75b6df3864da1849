// Package admin is the HTTP frontend: Pulsar's admin and lookup API, the WebSocket endpoints, metrics, the console, and
// Geminga's own routes under /geminga/v1.
//
// # Main types
//
//   - [Server] owns the listeners, and api has the handlers.
//   - A route is a method, a path pattern, the permission that it needs and its handler. To add one, put it in one of
//     the tables that routes.go joins. A policy's routes come from its policy.Spec.
//   - A request holds the path's values, the body and the caller. The method api.serve matches its route, authorises it,
//     calls the handler and audits a change.
//   - status is the region's health, which the console and `geminga status` only display.
//
// # Invariants
//
//   - Any node answers any route. A node that is no broker relays the whole request to a broker, and a broker forwards
//     work on a topic to that topic's owner (atOwner).
//   - A request is authorised once. A forwarded call carries the caller's identity, which is trusted only on the port
//     between nodes, and is never forwarded again.
//   - A route that names no permission is refused to everybody.
//   - A change runs to its end even if its caller hangs up, unless it times out or the server stops.
//   - What is not implemented answers 501, and so does a body with an unknown key that sets something.
package admin
