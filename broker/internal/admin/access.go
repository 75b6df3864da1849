package admin

import (
	"cmp"
	"encoding/json"
	"errors"
	"maps"
	"net/http"
	"net/url"
	"slices"
	"strings"

	"github.com/geminga-mq/geminga/broker/internal/adminrpc"
	"github.com/geminga-mq/geminga/broker/internal/ops"
	"github.com/geminga-mq/geminga/internal/auth"
	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/policy"
)

// permission is what a route needs of its caller. A superuser has every one, and a tenant's admins all
// that concern their tenant. A route that names none is refused to everybody.
type permission string

const (
	anyone        permission = "nothing"
	authenticated permission = "a role"
	superuser     permission = "a superuser"
	tenantAdmin   permission = "an admin of the tenant"
	mayList       permission = "the permission to produce or consume in the namespace"
	mayLookUp     permission = "the permission to produce or consume on the topic"
	mayProduce    permission = "the permission to produce to the topic"
	mayConsume    permission = "the permission to consume from the topic, and to use the subscription if one is named"

	// The handlers of these two show only what belongs to the caller's tenants.
	anyAdmin   permission = "an admin of some tenant"
	mayMonitor permission = "one of auth.metricsRoles, or an admin of some tenant"
)

// role is who made a request, for the record. It is empty if there is no authentication.
func (r *request) role() string { return r.caller.NameIn(r.pathValues["tenant"]) }

// authorizer decides who a caller is, and whether it has a permission.
type authorizer struct {
	*services
	issuers auth.Issuers // nil on a node that is no broker
}

// authorize authenticates the caller, and refuses one who lacks the permission. If fresh is set, it first refreshes
// the catalog. That comes after authentication, so that unknown callers cannot load the metadata store.
func (h *authorizer) authorize(r *request, needs permission, fresh bool) error {
	if needs == anyone {
		return nil
	}
	if err := h.authenticate(r); err != nil {
		return err
	}
	if fresh {
		if err := h.Catalog.Refresh(r.ctx); err != nil {
			return err
		}
	}
	// A forwarded call is part of a request that was allowed as a whole.
	if r.caller.Forwarded {
		return nil
	}
	allowed, err := h.allows(r, needs)
	if allowed || err != nil {
		return err
	}
	if r.pathValues["tenant"] != "" && needs != superuser && h.Auth.RevealsMissingTenants() {
		if _, err := h.findTenant(r); err != nil {
			return err
		}
	}
	if r.caller.Anonymous {
		return errcode.Unauthenticated.Errorf("this request has no credentials, and needs %s", needs)
	}
	return errcode.Forbidden.Errorf("role %q may not do this: it needs %s", r.role(), cmp.Or(needs, "a permission that nobody has"))
}

func (h *authorizer) authenticate(r *request) (err error) {
	credentials := auth.Credentials{CertificateName: auth.CommonName(r.TLS)}
	if fromNode(r.Context()) {
		if caller := r.Header.Get(adminrpc.CallerHeader); caller != "" {
			r.caller.Forwarded = true
			return json.Unmarshal([]byte(caller), &r.caller.Identity)
		}
		credentials.CertificateName, _ = url.PathUnescape(r.Header.Get(commonNameHeader)) // a node escaped it
	}
	header := r.Header.Get("Authorization")
	if token := r.query.Get("token"); token != "" && isSocket(r.Request) { // a browser can give a socket no header
		credentials.Method, credentials.Secret = auth.Token, auth.Secret(strings.TrimPrefix(token, "Bearer "))
	} else if user, password, ok := r.BasicAuth(); ok {
		credentials.Method, credentials.Secret = auth.Password, auth.Secret(user+":"+password)
	} else if scheme, token, _ := strings.Cut(header, " "); strings.EqualFold(scheme, "Bearer") {
		credentials.Method, credentials.Secret = auth.Token, auth.Secret(token)
	} else if header != "" && h.Auth != nil {
		return errcode.Unauthenticated.Errorf(`the Authorization header should be "Bearer" and a token, or "Basic" and user:password in base64`)
	}
	r.credentials = credentials
	r.caller.Identity, err = h.Auth.Authenticate(r.ctx, credentials, h.issuers)
	if err != nil && !errors.Is(err, auth.ErrUnavailable) {
		return errcode.Unauthenticated.Wrap(err)
	}
	return err
}

// allows reads only names, never whether they exist, so its answer tells nothing about another tenant.
func (h *authorizer) allows(r *request, needs permission) (bool, error) {
	who := r.caller.Identity
	switch needs {
	case authenticated:
		return true, nil
	case superuser:
		return who.Superuser, nil
	case anyAdmin:
		return who.Superuser || len(h.tenantsOf(r)) > 0, nil
	case mayMonitor:
		return who.ReadsMetrics || len(h.tenantsOf(r)) > 0, nil
	case tenantAdmin:
		return h.Catalog.Permissions.Administers(who, r.pathValues["tenant"]), nil
	case mayList:
		namespace, err := r.namespace()
		return err == nil && h.Catalog.Permissions.MayList(who, namespace), err
	case mayLookUp:
		name, err := r.topic()
		return err == nil && h.Catalog.Permissions.May(who, name, policy.Produce, policy.Consume), err
	case mayProduce:
		name, err := r.topic()
		return err == nil && h.Catalog.Permissions.May(who, name, policy.Produce), err
	case mayConsume:
		name, err := r.topic()
		if _, named := r.pathValues["subscription"]; err != nil || !named {
			return err == nil && h.Catalog.Permissions.May(who, name, policy.Consume), err
		}
		subscription, err := r.subscription()
		return err == nil && h.Catalog.Permissions.MaySubscribe(who, name, subscription), err
	}
	return false, nil
}

// permissionHandlers serve the grants on namespaces, topics and subscriptions.
type permissionHandlers struct{ *services }

func (h *permissionHandlers) routes() []route {
	const ofNamespace, ofTopic = ops.NamespacePath + "/permissions", ops.TopicPath + "/permissions"
	return []route{
		on(get+ofNamespace, tenantAdmin, show(h.findNamespace, func(n policy.Namespace) any { return nonNilMap(n.Grants.Roles) })),
		on(post+del+ofNamespace+"/{role}", tenantAdmin, with((*request).namespace, h.changeGrant)),
		on(get+ofNamespace+"/subscription", tenantAdmin, show(h.findNamespace, func(n policy.Namespace) any { return nonNilMap(n.Grants.Subscriptions) })),
		on(post+ofNamespace+"/subscription/{subscription}", tenantAdmin, with((*request).namespace, h.grantSubscription)),
		on(del+ofNamespace+"/{subscription}/{role}", tenantAdmin, with((*request).namespace, h.revokeSubscription)),
		on(get+ops.NamespacePath+"/subscriptionAuthMode", tenantAdmin, show(h.findNamespace, func(n policy.Namespace) any { return authMode(n.Grants.Prefixed) })),
		on(post+ops.NamespacePath+"/subscriptionAuthMode", tenantAdmin, with((*request).namespace, h.setSubscriptionAuthMode)),
		on(post+v2+"/namespaces/grantPermissionsOnTopics", anyAdmin, h.changeTopicGrants(true)),
		on(post+v2+"/namespaces/revokePermissionsOnTopics", anyAdmin, h.changeTopicGrants(false), allowedWhenFull),
		on(get+ofTopic, tenantAdmin, with((*request).topic, h.getTopicGrants)),
		on(post+del+ofTopic+"/{role}", tenantAdmin, with((*request).topic, h.changeTopicGrant)),
	}
}

// authMode is Pulsar's form of [policy.Grants.Prefixed].
type authMode bool

func (authMode) Constants() []string { return []string{"None", "Prefix"} }

func (m authMode) MarshalText() ([]byte, error) {
	if m {
		return []byte("Prefix"), nil
	}
	return []byte("None"), nil
}

func (m *authMode) UnmarshalText(text []byte) error {
	*m = string(text) == "Prefix"
	if !*m && len(text) > 0 && string(text) != "None" {
		return errcode.Invalid.Errorf(`the subscription auth mode is "None" or "Prefix", not %.50q`, text)
	}
	return nil
}

// grantee unescapes a second time, like [request.subscription].
func (r *request) grantee() string {
	if unescaped, err := url.PathUnescape(r.pathValues["role"]); err == nil {
		return unescaped
	}
	return r.pathValues["role"]
}

// actions are those of the body, or none for a revocation.
func (r *request) actions() (granted []policy.Action, err error) {
	if r.Method == http.MethodPost {
		err = r.decode(&granted, `["produce", "consume"]`)
	}
	return granted, err
}

func (h *permissionHandlers) changeGrant(r *request, namespace names.Namespace) (any, error) {
	granted, err := r.actions()
	if err != nil {
		return nil, err
	}
	return nil, h.Catalog.Permissions.Grant(r.ctx, namespace, r.grantee(), granted)
}

func (h *permissionHandlers) grantSubscription(r *request, namespace names.Namespace) (any, error) {
	var roles []string
	subscription, badName := r.subscription()
	if err := cmp.Or(badName, r.decode(&roles, `["billing"]`)); err != nil {
		return nil, err
	}
	return nil, h.Catalog.Permissions.GrantSubscription(r.ctx, namespace, subscription, roles)
}

func (h *permissionHandlers) revokeSubscription(r *request, namespace names.Namespace) (any, error) {
	subscription, err := r.subscription()
	if err != nil {
		return nil, err
	}
	return nil, h.Catalog.Permissions.RevokeSubscription(r.ctx, namespace, subscription, r.grantee())
}

func (h *permissionHandlers) setSubscriptionAuthMode(r *request, namespace names.Namespace) (any, error) {
	var mode authMode
	if err := r.decode(&mode, `"Prefix"`); err != nil {
		return nil, err
	}
	return nil, h.Catalog.Permissions.SetPrefixedSubscriptions(r.ctx, namespace, bool(mode))
}

// getTopicGrants includes the namespace's, as Pulsar does.
func (h *permissionHandlers) getTopicGrants(r *request, name names.Topic) (any, error) {
	n, err := h.findNamespace(r)
	all := nonNilMap(maps.Clone(n.Grants.Roles))
	for role, granted := range h.Catalog.Permissions.TopicGrants(name) {
		all[role] = slices.Compact(slices.Sorted(slices.Values(slices.Concat(all[role], granted))))
	}
	return all, err
}

func (h *permissionHandlers) changeTopicGrant(r *request, name names.Topic) (any, error) {
	granted, badBody := r.actions()
	n, err := h.findNamespace(r)
	if err := cmp.Or(badBody, err); err != nil {
		return nil, err
	}
	if err := h.checkRevocation(n, name, r.grantee()); err != nil && r.Method == http.MethodDelete {
		return nil, err
	}
	return nil, h.Catalog.Permissions.GrantTopic(r.ctx, name, r.grantee(), granted)
}

// changeTopicGrants returns the handler that grants or revokes on many topics of one namespace, all of which must exist.
func (h *permissionHandlers) changeTopicGrants(granting bool) handler {
	return with(func(r *request) ([]policy.TopicGrant, error) { return r.topicGrants(granting) }, func(r *request, grants []policy.TopicGrant) (any, error) {
		// From here on, and in the audit record, the call is that namespace's.
		namespace := grants[0].Topic.Namespace
		r.pathValues["tenant"], r.pathValues["namespace"], _ = strings.Cut(namespace.String(), "/")
		if !h.Catalog.Permissions.Administers(r.caller.Identity, namespace.Tenant) {
			return nil, errcode.Forbidden.Errorf("role %q may not do this: it needs %s", r.role(), tenantAdmin)
		}
		n, err := h.findNamespace(r)
		if err == nil && granting {
			err = errcode.Invalid.Wrap(h.Memory.Metadata.CheckRoom(namespace.Tenant))
		}
		if err != nil {
			return nil, err
		}
		err = tasks.All(grants, func(g policy.TopicGrant) error {
			t, err := h.ops.Reader.Find(r.ctx, g.Topic)
			if err == nil && t.Partitions == 0 {
				err = h.ops.Reader.Require(r.ctx, g.Topic)
			}
			if err == nil && !granting {
				err = h.checkRevocation(n, g.Topic, g.Role)
			}
			return err
		})
		if err != nil {
			return nil, err
		}
		return nil, h.Catalog.Permissions.GrantTopics(r.ctx, grants)
	})
}

func (r *request) topicGrants(granting bool) (grants []policy.TopicGrant, err error) {
	var items []json.RawMessage
	const example = `[{"topic": "persistent://acme/shop/orders", "role": "billing", "actions": ["consume"]}]`
	if err := r.decode(&items, example); err != nil || len(items) == 0 {
		return nil, cmp.Or(err, errcode.Malformed.Errorf("this request needs a list that is not empty, such as %s", example))
	}
	for _, item := range items {
		var g policy.TopicGrant
		var topic string
		known := jsonObject{"topic": &topic, "role": &g.Role}
		if granting {
			known["actions"] = &g.Actions
		}
		if err := known.decode(item, "an item of the list"); err != nil {
			return nil, err
		}
		if granting && g.Actions == nil { // it would revoke what the role has
			return nil, errcode.Malformed.Errorf("each item needs actions, as in %s", example)
		}
		g.Topic, err = names.ParseTopic(topic)
		if err != nil {
			return nil, errcode.Invalid.Wrap(err)
		}
		if grants = append(grants, g); g.Topic.Namespace != grants[0].Topic.Namespace {
			return nil, errcode.Malformed.Errorf("the topics must be of one namespace, and %s is not of %s", g.Topic, grants[0].Topic.Namespace)
		}
	}
	return grants, nil
}

// checkRevocation refuses one whose success would wrongly say that the role has lost the topic.
func (h *permissionHandlers) checkRevocation(n policy.Namespace, name names.Topic, role string) error {
	if h.Catalog.Permissions.TopicGrants(name)[role] == nil && n.Grants.Roles[role] != nil {
		return errcode.Invalid.Errorf("role %q has its permissions on the namespace, not on the topic: revoke them there", role)
	}
	return nil
}
