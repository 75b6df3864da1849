package admin

import (
	"maps"
	"net/http"
	"net/url"
	"slices"

	"github.com/geminga-mq/geminga/internal/auth"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/policy"
)

const issuerPath = "/geminga/v1/tenants/{tenant}/issuer"

var permissionRoutes = []route{
	{get, namespacePath + "/permissions", tenantAdmin, (*api).getGrants},
	{post, namespacePath + "/permissions/{role}", tenantAdmin, (*api).changeGrant},
	{del, namespacePath + "/permissions/{role}", tenantAdmin, (*api).changeGrant},
	{get, namespacePath + "/permissions/subscription", tenantAdmin, (*api).getSubscriptionGrants},
	{post, namespacePath + "/permissions/subscription/{subscription}", tenantAdmin, (*api).grantSubscription},
	{del, namespacePath + "/permissions/{subscription}/{role}", tenantAdmin, (*api).revokeSubscription},
	{get, namespacePath + "/subscriptionAuthMode", tenantAdmin, (*api).getSubscriptionAuthMode},
	{post, namespacePath + "/subscriptionAuthMode", tenantAdmin, (*api).setSubscriptionAuthMode},

	{get, topicPath + "/permissions", tenantAdmin, (*api).getTopicGrants},
	{post, topicPath + "/permissions/{role}", tenantAdmin, (*api).changeTopicGrant},
	{del, topicPath + "/permissions/{role}", tenantAdmin, (*api).changeTopicGrant},

	{get, issuerPath, tenantAdmin, (*api).getIssuer},
	{put, issuerPath, tenantAdmin, (*api).setIssuer},
	{del, issuerPath, tenantAdmin, (*api).removeIssuer},
}

// authPolicies is auth_policies in a namespace's JSON.
type authPolicies struct {
	Roles         map[string][]policy.Action            `json:"namespace_auth"`
	Topics        map[string]map[string][]policy.Action `json:"destination_auth"`
	Subscriptions map[string][]string                   `json:"subscription_auth_roles"`
}

func (a *api) authPolicies(n policy.Namespace) authPolicies {
	return authPolicies{nonNilMap(n.Grants.Roles), nonNilMap(a.Catalog.Permissions.GrantsByTopic(n.Name)), nonNilMap(n.Grants.Subscriptions)}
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
		return preconditionFailed(`the subscription auth mode is "None" or "Prefix", not %.50q`, text)
	}
	return nil
}

// nonNilMap returns a map that is encoded as {} when it is empty, where a nil map would be null.
func nonNilMap[V any](m map[string]V) map[string]V {
	if m == nil {
		return map[string]V{}
	}
	return m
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
	if r.Method == post {
		err = r.decode(&granted, `["produce", "consume"]`)
	}
	return granted, err
}

func (a *api) getGrants(r *request) (any, error) {
	n, err := a.findNamespace(r)
	return nonNilMap(n.Grants.Roles), err
}

func (a *api) changeGrant(r *request) (any, error) {
	namespace, err := r.namespace()
	if err != nil {
		return nil, err
	}
	granted, err := r.actions()
	if err != nil {
		return nil, err
	}
	return nil, a.Catalog.Permissions.Grant(r.ctx, namespace, r.grantee(), granted)
}

func (a *api) getSubscriptionGrants(r *request) (any, error) {
	n, err := a.findNamespace(r)
	return nonNilMap(n.Grants.Subscriptions), err
}

func (r *request) namespaceAndSubscription() (names.Namespace, string, error) {
	namespace, err := r.namespace()
	if err != nil {
		return namespace, "", err
	}
	subscription, err := r.subscription()
	return namespace, subscription, err
}

func (a *api) grantSubscription(r *request) (any, error) {
	namespace, subscription, err := r.namespaceAndSubscription()
	if err != nil {
		return nil, err
	}
	var roles []string
	if err := r.decode(&roles, `["billing"]`); err != nil {
		return nil, err
	}
	return nil, a.Catalog.Permissions.GrantSubscription(r.ctx, namespace, subscription, roles)
}

func (a *api) revokeSubscription(r *request) (any, error) {
	namespace, subscription, err := r.namespaceAndSubscription()
	if err != nil {
		return nil, err
	}
	return nil, a.Catalog.Permissions.RevokeSubscription(r.ctx, namespace, subscription, r.grantee())
}

func (a *api) getSubscriptionAuthMode(r *request) (any, error) {
	n, err := a.findNamespace(r)
	return authMode(n.Grants.Prefixed), err
}

func (a *api) setSubscriptionAuthMode(r *request) (any, error) {
	namespace, err := r.namespace()
	if err != nil {
		return nil, err
	}
	var name string
	if err := r.decode(&name, `"Prefix"`); err != nil {
		return nil, err
	}
	var mode authMode
	if err := mode.UnmarshalText([]byte(name)); err != nil {
		return nil, err
	}
	return nil, a.Catalog.Permissions.SetPrefixedSubscriptions(r.ctx, namespace, bool(mode))
}

// getTopicGrants includes the namespace's, as Pulsar does.
func (a *api) getTopicGrants(r *request) (any, error) {
	name, err := r.topic()
	if err != nil {
		return nil, err
	}
	n, err := a.findNamespace(r)
	all := nonNilMap(maps.Clone(n.Grants.Roles))
	for role, granted := range a.Catalog.Permissions.TopicGrants(name) {
		all[role] = slices.Compact(slices.Sorted(slices.Values(slices.Concat(all[role], granted))))
	}
	return all, err
}

func (a *api) changeTopicGrant(r *request) (any, error) {
	name, err := r.topic()
	if err != nil {
		return nil, err
	}
	granted, err := r.actions()
	if err != nil {
		return nil, err
	}
	n, err := a.findNamespace(r)
	if err != nil {
		return nil, err
	}
	// Success would say that the role has lost the topic.
	if role := r.grantee(); r.Method == del && a.Catalog.Permissions.TopicGrants(name)[role] == nil && n.Grants.Roles[role] != nil {
		return nil, preconditionFailed("role %q has its permissions on the namespace, not on the topic: revoke them there", role)
	}
	return nil, a.Catalog.Permissions.GrantTopic(r.ctx, name, r.grantee(), granted)
}

func (a *api) getIssuer(r *request) (any, error) {
	t, err := a.findTenant(r)
	if t.Issuer == nil {
		return nil, err
	}
	return t.Issuer, nil
}

func (a *api) setIssuer(r *request) (any, error) {
	t, err := a.findTenant(r)
	if err != nil {
		return nil, err
	}
	if r.hasNoBody() {
		return nil, preconditionFailed(`this request needs a body, such as {"issuer": "https://login.example", "publicKey": "-----BEGIN PUBLIC KEY..."}`)
	}
	var issuer auth.Issuer
	if err := r.decodeObject(jsonObject{
		"issuer": &issuer.Name, "audience": &issuer.Audience, "roleClaim": &issuer.RoleClaim,
		"publicKey": &issuer.PublicKey, "jwks": &issuer.JWKS, "jwksUrl": &issuer.JWKSURL,
	}); err != nil {
		return nil, err
	}
	if string(issuer.JWKS) == "null" {
		issuer.JWKS = nil
	}
	// Every broker would send requests there, from inside the operator's network.
	if issuer.JWKSURL != "" && !r.caller.Superuser && (t.Issuer == nil || t.Issuer.JWKSURL != issuer.JWKSURL) {
		return nil, statusErrorf(http.StatusForbidden, "only a superuser may set jwksUrl: give the keys themselves, as publicKey or jwks")
	}
	return nil, a.Catalog.Tenants.SetIssuer(r.ctx, t.Name, &issuer)
}

func (a *api) removeIssuer(r *request) (any, error) {
	t, err := a.findTenant(r)
	if err != nil {
		return nil, err
	}
	return nil, a.Catalog.Tenants.SetIssuer(r.ctx, t.Name, nil)
}
