package admin

import (
	"slices"

	"github.com/geminga-mq/geminga/internal/errcode"
)

func unknownRoute(r *request) (any, error) {
	path := pathSegments(r.URL)
	if feature := unsupportedFeature(path); feature != "" {
		return nil, errcode.Unsupported.Errorf("%s not supported", feature)
	}
	if slices.Contains([]string{"admin", "lookup", "ws", "console", "geminga"}, path[0]) {
		return nil, errcode.Unsupported.Errorf("%s %.200s is not implemented", r.Method, r.URL.EscapedPath())
	}
	return nil, errcode.NotFound.Errorf("there is nothing at %.200s: the admin API is under %s", r.URL.EscapedPath(), v2)
}

// notImplementedBecause answers a route that describes a part of Pulsar which has no counterpart here.
func notImplementedBecause(reason string) handler {
	return func(*request) (any, error) { return nil, errcode.Unsupported.Errorf("%s", reason) }
}

// isTransactionCoordinatorPath reports whether a path is what a client with transactions and an HTTP service URL asks for first.
func isTransactionCoordinatorPath(path []string) bool {
	return slices.Equal(path, []string{"admin", "v2", "persistent", "pulsar", "system", "transaction_coordinator_assign", "partitions"})
}

// unsupportedFeature names the part of Pulsar that a path with no route belongs to, with its verb, if it is one that Geminga lacks.
func unsupportedFeature(path []string) string {
	if len(path) < 3 || path[0] != "admin" {
		return ""
	}
	switch section := path[2]; {
	case section == "transactions", isTransactionCoordinatorPath(path):
		return "transactions are"
	case slices.Contains([]string{"functions", "worker", "worker-stats", "packages"}, section):
		return "Pulsar Functions are"
	case slices.Contains([]string{"sinks", "sources", "sink", "source"}, section):
		return "connectors are"
	case section == "persistent" && len(path) == 7 && path[6] == "offload":
		return "tiered storage is"
	}
	return ""
}
