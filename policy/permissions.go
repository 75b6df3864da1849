package policy

import (
	"cmp"
	"context"
	"maps"
	"net/url"
	"slices"
	"strings"

	"github.com/geminga-mq/geminga/internal/auth"
	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/policy/internal/record"
)

// Each role's grant is a field of its own, so that regions which grant to different roles at once lose
// neither. A namespace's record has the grants on it and on its subscriptions, and a topic's has its own.
const (
	rolePrefix       = "grant/"      // and the role
	subscriberPrefix = "subscriber/" // and the escaped subscription, a slash and the role
	prefixedField    = "prefixedSubscriptions"

	// A record takes no new role beyond this many bytes, which leaves room in the store for those that other regions
	// add meanwhile. A revoked role stays in the record, so that the revocation wins a merge with the grant.
	maxGrantBytes = 256 << 10
	fieldOverhead = 96
)

type Action string

// The actions that have an effect.
const (
	Produce Action = "produce"
	Consume Action = "consume"
)

// actions are all of Pulsar's. The others are kept, and concern features that this server lacks.
var actions = []Action{Produce, Consume, "functions", "sources", "sinks", "packages"}

// Constants has the actions in Pulsar's order.
func (Action) Constants() (all []string) {
	for _, action := range actions {
		all = append(all, string(action))
	}
	return all
}

type Grants struct {
	Roles map[string][]Action // on every topic
	// Subscriptions reserves a subscription's name, on every topic, for some roles. They still need Consume.
	Subscriptions map[string][]string
	// Prefixed lets a role use only the subscriptions whose names start with its own.
	Prefixed bool
}

func subscriberField(subscription, role string) string {
	return subscriberPrefix + url.PathEscape(subscription) + "/" + role
}

func (g Grants) fields() fields {
	values := fields{}
	for role, granted := range g.Roles {
		values[rolePrefix+role] = sortedSet(granted)
	}
	for subscription, roles := range g.Subscriptions {
		for _, role := range roles {
			values[subscriberField(subscription, role)] = true
		}
	}
	if g.Prefixed {
		values[prefixedField] = true
	}
	return values
}

func grantsOf(r record.Record) (g Grants) {
	for role, granted := range fieldsUnder[[]Action](r, rolePrefix) {
		if len(granted) > 0 {
			g.Roles = record.WithEntry(g.Roles, role, granted)
		}
	}
	for _, rest := range slices.Sorted(maps.Keys(fieldsUnder[bool](r, subscriberPrefix))) { // a revoked one is null
		escaped, role, _ := strings.Cut(rest, "/")
		subscription, _ := url.PathUnescape(escaped) // we escaped it
		g.Subscriptions = record.WithEntry(g.Subscriptions, subscription, append(g.Subscriptions[subscription], role))
	}
	g.Prefixed = record.Value[bool](r, prefixedField)
	return g
}

func (g Grants) check() (err error) {
	for role, granted := range g.Roles {
		err = cmp.Or(err, auth.CheckRole(role))
		for _, action := range granted {
			err = cmp.Or(err, require(slices.Contains(actions, action), "there is no action %.50q: the actions are %v", action, actions))
		}
	}
	for subscription, roles := range g.Subscriptions {
		err = cmp.Or(err, names.CheckSubscription(subscription))
		for _, role := range roles {
			err = cmp.Or(err, auth.CheckRole(role))
		}
	}
	return cmp.Or(errcode.Invalid.Wrap(err), checkGrantSize(record.Record{}, g.fields()))
}

// checkGrantSize never refuses a change to a role that the record has, so a revocation always fits.
func checkGrantSize(r record.Record, values fields) error {
	size := 0
	for field := range values {
		if _, has := r.Fields[field]; !has {
			size += len(field) + fieldOverhead
		}
	}
	if size == 0 {
		return nil
	}
	for field := range r.Fields {
		size += len(field) + fieldOverhead
	}
	return require(size <= maxGrantBytes,
		"there is no room for more roles here: grants, revoked ones included, may take %d bytes; let clients share roles", maxGrantBytes)
}

// Permissions keeps the grants, and decides what a caller may do. A superuser may do everything, and a tenant's admins
// everything inside that tenant. Something that does not exist is refused in the same way as something that belongs to
// another tenant, so a refusal does not reveal which names exist.
type Permissions struct{ store *store }

// Administers reports whether a caller is a superuser or one of the tenant's admins.
func (ps *Permissions) Administers(who auth.Identity, tenant string) bool {
	if who.Superuser {
		return true
	}
	r, _ := ps.store.find(tenantPath(tenant))
	return who.IsAmong(tenant, record.Value[[]string](r, "adminRoles"))
}

// MayList reports whether a caller may learn the names of a namespace's topics.
func (ps *Permissions) MayList(who auth.Identity, namespace names.Namespace) bool {
	return ps.Administers(who, namespace.Tenant) ||
		who.HasRole(namespace.Tenant, func(role string) bool { return includesAny(ps.grantedIn(namespace, role), Produce, Consume) })
}

// May reports whether a caller may do at least one of the actions on a topic.
func (ps *Permissions) May(who auth.Identity, topic names.Topic, wanted ...Action) bool {
	tenant := topic.Namespace.Tenant
	return ps.Administers(who, tenant) || who.HasRole(tenant, func(role string) bool { return ps.grants(role, topic, wanted...) })
}

// MaySubscribe reports whether a caller may consume from a topic through that subscription. One role must meet every
// condition, so that two roles together allow no more than each does.
func (ps *Permissions) MaySubscribe(who auth.Identity, topic names.Topic, subscription string) bool {
	if ps.Administers(who, topic.Namespace.Tenant) {
		return true
	}
	r, _ := ps.store.find(namespacePath(topic.Namespace))
	return who.HasRole(topic.Namespace.Tenant, func(role string) bool {
		if !ps.grants(role, topic, Consume) || record.Value[bool](r, prefixedField) && !strings.HasPrefix(subscription, role) {
			return false
		}
		return record.Value[bool](r, subscriberField(subscription, role)) || len(fieldsUnder[bool](r, subscriberField(subscription, ""))) == 0
	})
}

func (ps *Permissions) grants(role string, topic names.Topic, wanted ...Action) bool {
	parent, _ := topic.Partition()
	return includesAny(ps.grantedIn(topic.Namespace, role), wanted...) ||
		includesAny(record.Value[[]Action](ps.store.topicRecord(parent), rolePrefix+role), wanted...)
}

func (ps *Permissions) grantedIn(namespace names.Namespace, role string) []Action {
	r, _ := ps.store.find(namespacePath(namespace))
	return record.Value[[]Action](r, rolePrefix+role)
}

func includesAny(granted []Action, wanted ...Action) bool {
	return slices.ContainsFunc(wanted, func(action Action) bool { return slices.Contains(granted, action) })
}

// Grant replaces what a role may do on every topic of a namespace. No actions revoke it.
func (ps *Permissions) Grant(ctx context.Context, namespace names.Namespace, role string, granted []Action) error {
	g := Grants{Roles: map[string][]Action{role: granted}}
	return ps.changeGrants(ctx, namespacePath(namespace), g, func(record.Record) fields { return g.fields() })
}

// GrantSubscription replaces the roles that a subscription's name is reserved for. With none it is open
// to every role that may consume.
func (ps *Permissions) GrantSubscription(ctx context.Context, namespace names.Namespace, subscription string, roles []string) error {
	g := Grants{Subscriptions: map[string][]string{subscription: roles}}
	return ps.changeGrants(ctx, namespacePath(namespace), g, func(r record.Record) fields {
		values := fields{}
		for _, former := range grantsOf(r).Subscriptions[subscription] {
			values[subscriberField(subscription, former)] = nil
		}
		maps.Copy(values, g.fields())
		return values
	})
}

// RevokeSubscription takes one role off those that a subscription's name is reserved for.
func (ps *Permissions) RevokeSubscription(ctx context.Context, namespace names.Namespace, subscription, role string) error {
	g := Grants{Subscriptions: map[string][]string{subscription: {role}}}
	return ps.changeGrants(ctx, namespacePath(namespace), g, func(record.Record) fields { return fields{subscriberField(subscription, role): nil} })
}

func (ps *Permissions) SetPrefixedSubscriptions(ctx context.Context, namespace names.Namespace, on bool) error {
	return ps.changeGrants(ctx, namespacePath(namespace), Grants{}, func(record.Record) fields { return fields{prefixedField: on} })
}

// changeGrants sets fields of a namespace or a topic, if the names and actions in named are valid.
func (ps *Permissions) changeGrants(ctx context.Context, path record.Path, named Grants, change func(record.Record) fields) error {
	if err := named.check(); err != nil {
		return err
	}
	return ps.store.update(ctx, path, func(r record.Record) (record.Record, error) {
		values := change(r)
		return ps.store.setFields(r, values), checkGrantSize(r, values)
	})
}

// GrantTopic replaces what a role may do on a topic and its partitions. No actions revoke it. The topic
// need not exist yet, and deleting it revokes everything.
func (ps *Permissions) GrantTopic(ctx context.Context, topic names.Topic, role string, granted []Action) error {
	return ps.GrantTopics(ctx, []TopicGrant{{topic, role, granted}})
}

// A TopicGrant is what one role may do on one topic.
type TopicGrant struct {
	Topic   names.Topic
	Role    string
	Actions []Action
}

// CheckTopicGrants returns why some grants could not be made, whatever the catalog holds.
func CheckTopicGrants(grants []TopicGrant) error {
	for _, g := range grants {
		if parent, index := g.Topic.Partition(); index >= 0 {
			return errcode.Invalid.Errorf("a partition has the permissions of its topic: name %s", parent)
		}
		if err := (Grants{Roles: map[string][]Action{g.Role: g.Actions}}).check(); err != nil {
			return err
		}
	}
	return nil
}

// GrantTopics is GrantTopic for many. If one is refused, none is made. They take several commits, so after a temporary
// error some may have been made.
func (ps *Permissions) GrantTopics(ctx context.Context, grants []TopicGrant) error {
	if err := CheckTopicGrants(grants); err != nil {
		return err
	}
	pending := map[names.Topic]fields{}
	for _, g := range grants {
		pending[g.Topic] = record.WithEntry(pending[g.Topic], rolePrefix+g.Role, any(sortedSet(g.Actions)))
	}
	for len(pending) > 0 {
		var batch []names.Topic
		err := ps.store.Update(ctx, func() (records []record.Record, err error) {
			const mostRecords, mostBytes = 100, 512 << 10
			size := 0
			batch = nil
			for topic, values := range pending {
				r, err := ps.store.findOrNew(topicPath(topic))
				if err := cmp.Or(err, checkGrantSize(r, values)); err != nil {
					return nil, err
				}
				if len(batch) < mostRecords && size < mostBytes {
					r = ps.store.setFields(r, values)
					records, batch, size = append(records, r), append(batch, topic), size+len(record.Marshal(r))
				}
			}
			return records, nil
		})
		if err != nil {
			return err
		}
		for _, topic := range batch {
			delete(pending, topic)
		}
	}
	return nil
}

// TopicGrants returns what was granted on the topic itself, or on the one it is a partition of, by role.
func (ps *Permissions) TopicGrants(topic names.Topic) map[string][]Action {
	parent, _ := topic.Partition()
	return grantsOf(ps.store.topicRecord(parent)).Roles
}

// GrantsByTopic is TopicGrants for every topic of a namespace that has any.
func (ps *Permissions) GrantsByTopic(namespace names.Namespace) (found map[string]map[string][]Action) {
	for _, topic := range ps.store.topicsIn(namespace) {
		if roles := grantsOf(ps.store.topicRecord(topic)).Roles; roles != nil {
			found = record.WithEntry(found, topic.String(), roles)
		}
	}
	return found
}
