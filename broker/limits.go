package broker

import (
	"cmp"
	"log/slog"

	"github.com/geminga-mq/geminga/broker/internal/admission"
)

// Limits bound how many things clients can have on one node. A zero takes the default.
type Limits struct {
	// Connections bounds those of the binary protocol, and apart from them those of HTTP; 20,000.
	Connections int
	// ConnectionsPerAddress does the same for each IP address; no limit.
	ConnectionsPerAddress int
	// ProducersAndConsumers bounds them together; 500,000.
	ProducersAndConsumers int
	// Topics is how many the node has loaded when it stops making them for clients; 100,000.
	Topics int
	// SubscriptionsPerTopic holds whatever a policy says; 10,000.
	SubscriptionsPerTopic int
}

func (l Limits) withDefaults() Limits {
	l.Connections, l.ProducersAndConsumers = cmp.Or(l.Connections, 20_000), cmp.Or(l.ProducersAndConsumers, 500_000)
	l.Topics, l.SubscriptionsPerTopic = cmp.Or(l.Topics, 100_000), cmp.Or(l.SubscriptionsPerTopic, 10_000)
	return l
}

// The two frontends are counted apart, so that an operator can still reach a node that clients have filled. Together
// they leave a quarter of the open files to storage and the other nodes.

func (l Limits) pulsarConnLimiter(logger *slog.Logger) *admission.ConnLimiter {
	return l.connLimiter("Pulsar", 2, logger)
}

func (l Limits) httpConnLimiter(logger *slog.Logger) *admission.ConnLimiter {
	return l.connLimiter("HTTP", 4, logger)
}

func (l Limits) connLimiter(protocol string, fileShare int, logger *slog.Logger) *admission.ConnLimiter {
	limits := admission.Limits{Total: l.withDefaults().Connections, PerAddress: l.ConnectionsPerAddress, FileShare: fileShare}
	return admission.NewConnLimiter(protocol, limits, cmp.Or(logger, slog.New(slog.DiscardHandler)))
}
