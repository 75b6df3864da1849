package admin

import (
	"maps"
	"net/http"
	"net/url"
	"slices"

	"github.com/geminga-mq/geminga/broker/internal/ops"
	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/policy"
)

// permissionHandlers serve the grants on namespaces, topics and subscriptions.
type permissionHandlers struct {
	find    finder
	catalog *policy.Catalog
}

func (h *permissionHandlers) routes() []route {
	const ofNamespace, ofTopic = ops.NamespacePath + "/permissions", ops.TopicPath + "/permissions"
	return []route{
		on(get+ofNamespace, tenantAdmin, h.getGrants),
		on(post+ofNamespace+"/{role}", tenantAdmin, with((*request).namespace, h.changeGrant)),
		on(del+ofNamespace+"/{role}", tenantAdmin, with((*request).namespace, h.changeGrant)),
		on(get+ofNamespace+"/subscription", tenantAdmin, h.getSubscriptionGrants),
		on(post+ofNamespace+"/subscription/{subscription}", tenantAdmin, with((*request).namespace, h.grantSubscription)),
		on(del+ofNamespace+"/{subscription}/{role}", tenantAdmin, with((*request).namespace, h.revokeSubscription)),
		on(get+ops.NamespacePath+"/subscriptionAuthMode", tenantAdmin, h.getSubscriptionAuthMode),
		on(post+ops.NamespacePath+"/subscriptionAuthMode", tenantAdmin, with((*request).namespace, h.setSubscriptionAuthMode)),
		on(get+ofTopic, tenantAdmin, with((*request).topic, h.getTopicGrants)),
		on(post+ofTopic+"/{role}", tenantAdmin, with((*request).topic, h.changeTopicGrant)),
		on(del+ofTopic+"/{role}", tenantAdmin, with((*request).topic, h.changeTopicGrant)),
	}
}

// authObject reads auth_policies, but for the grants on topics: those are made once the namespace exists.
func authObject(g *policy.Grants) jsonObject {
	return jsonObject{"namespace_auth": &g.Roles, "subscription_auth_roles": &g.Subscriptions}
}

// authMode is Pulsar's form of [policy.Grants.Prefixed].
type authMode bool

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

func (h *permissionHandlers) getGrants(r *request) (any, error) {
	n, err := h.find.namespace(r)
	return nonNilMap(n.Grants.Roles), err
}

func (h *permissionHandlers) changeGrant(r *request, namespace names.Namespace) (any, error) {
	granted, err := r.actions()
	if err != nil {
		return nil, err
	}
	return nil, h.catalog.Permissions.Grant(r.ctx, namespace, r.grantee(), granted)
}

func (h *permissionHandlers) getSubscriptionGrants(r *request) (any, error) {
	n, err := h.find.namespace(r)
	return nonNilMap(n.Grants.Subscriptions), err
}

func (h *permissionHandlers) grantSubscription(r *request, namespace names.Namespace) (any, error) {
	subscription, err := r.subscription()
	if err != nil {
		return nil, err
	}
	var roles []string
	if err := r.decode(&roles, `["billing"]`); err != nil {
		return nil, err
	}
	return nil, h.catalog.Permissions.GrantSubscription(r.ctx, namespace, subscription, roles)
}

func (h *permissionHandlers) revokeSubscription(r *request, namespace names.Namespace) (any, error) {
	subscription, err := r.subscription()
	if err != nil {
		return nil, err
	}
	return nil, h.catalog.Permissions.RevokeSubscription(r.ctx, namespace, subscription, r.grantee())
}

func (h *permissionHandlers) getSubscriptionAuthMode(r *request) (any, error) {
	n, err := h.find.namespace(r)
	return authMode(n.Grants.Prefixed), err
}

func (h *permissionHandlers) setSubscriptionAuthMode(r *request, namespace names.Namespace) (any, error) {
	var name string
	if err := r.decode(&name, `"Prefix"`); err != nil {
		return nil, err
	}
	var mode authMode
	if err := mode.UnmarshalText([]byte(name)); err != nil {
		return nil, err
	}
	return nil, h.catalog.Permissions.SetPrefixedSubscriptions(r.ctx, namespace, bool(mode))
}

// getTopicGrants includes the namespace's, as Pulsar does.
func (h *permissionHandlers) getTopicGrants(r *request, name names.Topic) (any, error) {
	n, err := h.find.namespace(r)
	all := nonNilMap(maps.Clone(n.Grants.Roles))
	for role, granted := range h.catalog.Permissions.TopicGrants(name) {
		all[role] = slices.Compact(slices.Sorted(slices.Values(slices.Concat(all[role], granted))))
	}
	return all, err
}

func (h *permissionHandlers) changeTopicGrant(r *request, name names.Topic) (any, error) {
	granted, err := r.actions()
	if err != nil {
		return nil, err
	}
	n, err := h.find.namespace(r)
	if err != nil {
		return nil, err
	}
	// Success would say that the role has lost the topic.
	if role := r.grantee(); r.Method == http.MethodDelete && h.catalog.Permissions.TopicGrants(name)[role] == nil && n.Grants.Roles[role] != nil {
		return nil, errcode.Invalid.Errorf("role %q has its permissions on the namespace, not on the topic: revoke them there", role)
	}
	return nil, h.catalog.Permissions.GrantTopic(r.ctx, name, r.grantee(), granted)
}
