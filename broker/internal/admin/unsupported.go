package admin

import "slices"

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
