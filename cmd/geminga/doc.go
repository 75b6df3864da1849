// Geminga is a geo-replicated message broker that speaks Apache Pulsar's protocol.
//
// This package is the command line. The function rootCommand lists the commands, which fall into these groups:
//
//   - Running nodes: serve and standalone.
//   - Securing a deployment: init, certs and tokens.
//   - Clients: produce, consume, sql and bench.
//   - Administration: admin, status, failover, retire, drain, ledgers and upgrade.
//   - Testing: up, fault and drill.
//
// A command that talks to a node does so through nodeClient, which holds the address and the credentials. Each verb of
// `geminga admin` is an adminVerb: a route, and the adminOption values that map its flags into the request.
//
// A command returns its error, and execute prints it as one line. The exit code is 2 for a usageError, and 1 for any
// other error.
package main
