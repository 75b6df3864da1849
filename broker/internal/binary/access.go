package binary

import (
	"context"
	"fmt"
	"slices"

	"github.com/geminga-mq/geminga/internal/auth"
	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/policy"
)

// requiredPermission is what a command needs of its client. It reads only names, never
// whether they exist, so a refusal tells nothing about another tenant. The zero
// value is refused to everybody.
type requiredPermission struct {
	granted func(*policy.Catalog, auth.Identity) bool
	topic   names.Topic // of a namespace, only that is set
	verb    string
	subject fmt.Stringer
	invalid error // set if the name does not parse; it is returned in place of a refusal
}

func mayList(namespace string) requiredPermission {
	name, err := names.ParseNamespace(namespace)
	return requiredPermission{
		func(c *policy.Catalog, who auth.Identity) bool { return c.Permissions.MayList(who, name) },
		names.Topic{Namespace: name}, "list the topics of", name, errcode.InvalidTopicName.Wrap(err),
	}
}

func mayLookUp(topic string) requiredPermission {
	return may(topic, "produce to or consume from", policy.Produce, policy.Consume)
}

func mayProduce(topic string) requiredPermission { return may(topic, "produce to", policy.Produce) }

func may(topic, verb string, anyOf ...policy.Action) requiredPermission {
	name, err := parseTopic(topic)
	return requiredPermission{func(c *policy.Catalog, who auth.Identity) bool { return c.Permissions.May(who, name, anyOf...) }, name, verb, name, err}
}

func maySubscribe(topic, subscription string) requiredPermission {
	name, err := parseTopic(topic)
	return requiredPermission{
		func(c *policy.Catalog, who auth.Identity) bool {
			return c.Permissions.MaySubscribe(who, name, subscription)
		},
		name, fmt.Sprintf("consume as subscription %.200q from", subscription), name, err,
	}
}

// watchPermissions applies changes of grants and credentials to the clients that are already connected.
func (s *Server) watchPermissions() {
	s.issuers, s.unwatch = s.options.Catalog.Issuers, func() {}
	if s.options.Auth == nil {
		return
	}
	// Revocations must not queue behind an issuer whose keys are being fetched.
	impatient, cancel := context.WithCancel(context.Background())
	cancel()
	s.unwatch = s.options.Catalog.Watch(func(policy.Change) {
		for _, c := range s.signedIn() {
			changed := c.session.identity().Within != nil && c.session.recheckCredentials(impatient)
			if changed || !c.session.identity().Superuser {
				c.recheckPermissions()
			}
		}
	})
	s.tasks.Every(s.options.KeepAlive, func(ctx context.Context) {
		for _, c := range s.signedIn() {
			if c.session.recheckCredentials(ctx) {
				c.recheckPermissions()
			}
		}
	})
}

func (s *Server) signedIn() []*client {
	return slices.DeleteFunc(s.connected(), func(c *client) bool { return c.session.login.Load() == nil })
}

// transactionCoordinatorTopic is the topic that a client with transactions asks for first.
const transactionCoordinatorTopic = "persistent://pulsar/system/transaction_coordinator_assign"

func parseTopic(name string) (names.Topic, error) {
	if name == transactionCoordinatorTopic {
		return names.Topic{}, errTransactions
	}
	parsed, err := names.ParseTopic(name)
	return parsed, errcode.InvalidTopicName.Wrap(err)
}
