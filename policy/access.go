package policy

import (
	"slices"
	"strings"

	"github.com/geminga-mq/geminga/internal/auth"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/policy/internal/record"
)

// These methods decide what a caller may do. A superuser may do everything, and a tenant's admins everything inside
// that tenant. Something that does not exist is refused in the same way as something that belongs to another tenant,
// so a refusal does not reveal which names exist.

// Administers reports whether a caller is a superuser or one of the tenant's admins.
func (c *Catalog) Administers(who auth.Identity, tenant string) bool {
	if who.Superuser {
		return true
	}
	r, _ := c.findTenant(tenant)
	role := who.RoleIn(tenant)
	return role != "" && slices.Contains(record.Value[[]string](r, "adminRoles"), role)
}

// MayList reports whether a caller may learn the names of a namespace's topics.
func (c *Catalog) MayList(who auth.Identity, namespace names.Namespace) bool {
	return c.Administers(who, namespace.Tenant) || includesAny(c.grantedIn(namespace, who.RoleIn(namespace.Tenant)), Produce, Consume)
}

// May reports whether a caller may do at least one of the actions on a topic.
func (c *Catalog) May(who auth.Identity, topic names.Topic, wanted ...Action) bool {
	role := who.RoleIn(topic.Namespace.Tenant)
	parent, _ := topic.Partition()
	return c.Administers(who, topic.Namespace.Tenant) || includesAny(c.grantedIn(topic.Namespace, role), wanted...) ||
		includesAny(record.Value[[]Action](c.topicRecord(parent), rolePrefix+role), wanted...)
}

// MaySubscribe reports whether a caller may consume from a topic through that subscription.
func (c *Catalog) MaySubscribe(who auth.Identity, topic names.Topic, subscription string) bool {
	if c.Administers(who, topic.Namespace.Tenant) {
		return true
	}
	role := who.RoleIn(topic.Namespace.Tenant)
	r, _ := c.findNamespace(topic.Namespace)
	if !c.May(who, topic, Consume) || record.Value[bool](r, prefixedField) && !strings.HasPrefix(subscription, role) {
		return false
	}
	if record.Value[bool](r, subscriberField(subscription, role)) {
		return true
	}
	others := subscriberField(subscription, "")
	for field := range r.Fields {
		if strings.HasPrefix(field, others) && record.Value[bool](r, field) {
			return false
		}
	}
	return true
}

func (c *Catalog) grantedIn(namespace names.Namespace, role string) []Action {
	r, _ := c.findNamespace(namespace)
	return record.Value[[]Action](r, rolePrefix+role)
}

func includesAny(granted []Action, wanted ...Action) bool {
	return slices.ContainsFunc(wanted, func(action Action) bool { return slices.Contains(granted, action) })
}
