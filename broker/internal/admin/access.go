package admin

import (
	"cmp"
	"encoding/json"
	"errors"
	"net/http"
	"net/url"
	"slices"
	"strings"

	"github.com/geminga-mq/geminga/internal/auth"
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
func (r *request) role() string {
	return cmp.Or(r.caller.RoleIn(r.pathValues["tenant"]), r.caller.Name())
}

// authorize authenticates the caller, and refuses one who lacks the permission. If fresh is set, it first refreshes
// the catalog. That comes after authentication, so that unknown callers cannot load the metadata store.
func (a *api) authorize(r *request, needs permission, fresh bool) error {
	if needs == anyone {
		return nil
	}
	if err := a.authenticate(r); err != nil {
		return err
	}
	if fresh {
		if err := a.Catalog.Refresh(r.ctx); err != nil {
			return err
		}
	}
	// A forwarded call is part of a request that was allowed as a whole.
	if r.preauthorized {
		return nil
	}
	allowed, err := a.allows(r, needs)
	if allowed || err != nil {
		return err
	}
	if needs == tenantAdmin && a.Auth.RevealsMissingTenants() {
		if _, err := a.findTenant(r); err != nil {
			return err
		}
	}
	if r.caller.Anonymous {
		return statusErrorf(http.StatusUnauthorized, "this request has no credentials, and needs %s", needs)
	}
	return statusErrorf(http.StatusForbidden, "role %q may not do this: it needs %s", r.role(), cmp.Or(needs, "a permission that nobody has"))
}

func (a *api) authenticate(r *request) (err error) {
	credentials := auth.Credentials{CertificateName: auth.CommonName(r.TLS)}
	if r.Context().Value(fromNodeKey{}) == true {
		if caller := r.Header.Get(callerHeader); caller != "" {
			r.preauthorized = true
			return json.Unmarshal([]byte(caller), &r.caller)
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
	} else if header != "" && a.Auth != nil {
		return statusErrorf(http.StatusUnauthorized, `the Authorization header should be "Bearer" and a token, or "Basic" and user:password in base64`)
	}
	r.credentials = credentials
	r.caller, err = a.Auth.Authenticate(r.ctx, credentials, a.issuers)
	if err != nil && !errors.Is(err, auth.ErrUnavailable) {
		return statusErrorf(http.StatusUnauthorized, "%v", err)
	}
	return err
}

// allows reads only names, never whether they exist, so its answer tells nothing about another tenant.
func (a *api) allows(r *request, needs permission) (bool, error) {
	who := r.caller
	switch needs {
	case authenticated:
		return true, nil
	case superuser:
		return who.Superuser, nil
	case anyAdmin:
		return who.Superuser || len(a.tenantsOf(r)) > 0, nil
	case mayMonitor:
		return who.ReadsMetrics || len(a.tenantsOf(r)) > 0, nil
	case tenantAdmin:
		return a.administers(r, r.pathValues["tenant"]), nil
	case mayList:
		namespace, err := r.namespace()
		return err == nil && a.Catalog.Permissions.MayList(who, namespace), err
	case mayLookUp:
		name, err := r.topic()
		return err == nil && a.Catalog.Permissions.May(who, name, policy.Produce, policy.Consume), err
	case mayProduce:
		name, err := r.topic()
		return err == nil && a.Catalog.Permissions.May(who, name, policy.Produce), err
	case mayConsume:
		name, err := r.topic()
		if _, named := r.pathValues["subscription"]; err != nil || !named {
			return err == nil && a.Catalog.Permissions.May(who, name, policy.Consume), err
		}
		subscription, err := r.subscription()
		return err == nil && a.Catalog.Permissions.MaySubscribe(who, name, subscription), err
	}
	return false, nil
}

func (a *api) administers(r *request, tenant string) bool {
	return a.Catalog.Permissions.Administers(r.caller, tenant)
}

// tenantsOf returns the tenants that the caller administers. A node that is no broker knows of none.
func (a *api) tenantsOf(r *request) []string {
	if a.relayOnly {
		return nil
	}
	return slices.DeleteFunc(a.Catalog.Tenants.Names(), func(tenant string) bool { return !a.administers(r, tenant) })
}
