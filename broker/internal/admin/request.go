package admin

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"io"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"

	"github.com/geminga-mq/geminga/broker/internal/adminrpc"
	"github.com/geminga-mq/geminga/broker/internal/input"
	"github.com/geminga-mq/geminga/broker/internal/ops"
	"github.com/geminga-mq/geminga/broker/internal/topic"
	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/internal/auth"
	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/policy"
	"github.com/geminga-mq/geminga/storage"
)

const maxBody = 1 << 20

type request struct {
	*http.Request
	ctx        context.Context
	pathValues map[string]string
	query      *input.Reader
	body       []byte
	bodyRead   bool // by the handler

	credentials auth.Credentials
	caller      adminrpc.Caller
	// auditValue, if set, is recorded in place of the body.
	auditValue string
}

func readBody(w http.ResponseWriter, r *http.Request) ([]byte, error) {
	body, err := io.ReadAll(http.MaxBytesReader(w, r.Body, maxBody))
	if _, tooLarge := errors.AsType[*http.MaxBytesError](err); tooLarge {
		return nil, errcode.RequestTooLarge.Errorf("the body is larger than the limit of %d bytes", maxBody)
	}
	if err != nil {
		return nil, errcode.Malformed.Errorf("the body could not be read: %v", err)
	}
	return bytes.TrimPrefix(body, []byte("\ufeff")), nil // some editors start a file with that
}

// boolQuery reads a boolean of the query as Pulsar does: anything but "true" is false.
func (r *request) boolQuery(name string) bool { return strings.EqualFold(r.query.Get(name), "true") }

// name returns a checked value of the path.
func (r *request) name(key, kind string) (string, error) {
	return r.pathValues[key], errcode.Invalid.Wrap(names.Check(kind, r.pathValues[key]))
}

func (r *request) namespace() (names.Namespace, error) {
	tenant, err := r.name("tenant", "tenant")
	if err != nil {
		return names.Namespace{}, err
	}
	name, err := names.ParseNamespace(tenant + "/" + r.pathValues["namespace"])
	return name, errcode.Invalid.Wrap(err)
}

func (r *request) topic() (names.Topic, error) {
	namespace, err := r.namespace()
	if err != nil {
		return names.Topic{}, err
	}
	// In a full name, a slash would be read as the start of another part.
	local := r.pathValues["topic"]
	if strings.Contains(local, "/") {
		return names.Topic{}, errcode.Invalid.Errorf("the topic name %.200q contains a slash", local)
	}
	name, err := names.ParseTopic(namespace.String() + "/" + local)
	name.Persistent = r.persistent()
	return name, errcode.Invalid.Wrap(err)
}

func (r *request) persistent() bool { return r.pathValues["domain"] == "" }

// subscription unescapes a second time, because Pulsar's admin clients escape this name twice. A socket's has it once.
// It is empty if the path names none.
func (r *request) subscription() (string, error) {
	name, named := r.pathValues["subscription"]
	if !named {
		return "", nil
	}
	if unescaped, err := url.QueryUnescape(name); err == nil && !isSocket(r.Request) {
		name = unescaped
	}
	return name, errcode.Invalid.Wrap(names.CheckSubscription(name))
}

func parseInt(text, what string, least int64) (int64, error) {
	n, err := strconv.ParseInt(text, 10, 64)
	if err != nil {
		return 0, wrongTypeError{errcode.Invalid.Errorf("%s should be a whole number, not %.50q", what, text)}
	}
	if n < least {
		return 0, errcode.Invalid.Errorf("%s should be a whole number from %d up, not %.50q", what, least, text)
	}
	return n, nil
}

// A wrongTypeError refuses a value of the path or the query that is no number, or no constant, where one is wanted. Pulsar
// finds no operation for such a request, so on its routes the status is 404.
type wrongTypeError struct{ error }

func (e wrongTypeError) Unwrap() error { return e.error }

func (r *request) intQueryOr(key string, absent, least int64) (int64, error) {
	if r.query.Get(key) == "" {
		return absent, nil
	}
	return parseInt(r.query.Get(key), key, least)
}

// The methods of services look up what a request's path names, and refuse what does not exist.

func (s *services) findRegion(r *request) (policy.Region, error) {
	region, ok := s.Catalog.Regions.Get(r.pathValues["cluster"])
	if !ok {
		return region, errcode.NotFound.Errorf("region %.200q does not exist", r.pathValues["cluster"])
	}
	return region, nil
}

func (s *services) findTenant(r *request) (policy.Tenant, error) {
	name, badName := r.name("tenant", "tenant")
	t, err := ops.FindTenant(s.Catalog, name)
	return t, cmp.Or(badName, err)
}

// tenantsOf returns the tenants that the caller administers. A node that is no broker knows of none.
func (s *services) tenantsOf(r *request) []string {
	if s.Catalog == nil {
		return nil
	}
	return slices.DeleteFunc(s.Catalog.Tenants.Names(), func(tenant string) bool { return !s.Catalog.Permissions.Administers(r.caller.Identity, tenant) })
}

func (s *services) findNamespace(r *request) (policy.Namespace, error) {
	name, err := r.namespace()
	if err != nil {
		return policy.Namespace{}, err
	}
	return ops.FindNamespace(s.Catalog, name)
}

// findScope returns the namespace, or its bundle if the path names one.
func (s *services) findScope(r *request) (ops.Scope, error) {
	n, err := s.findNamespace(r)
	wanted, named := r.pathValues["bundle"]
	if err != nil || !named {
		return ops.Scope{Namespace: n.Name}, err
	}
	bundles, err := s.Ownership.Bundles(r.ctx, n.Name.String())
	for _, bundle := range bundles {
		if strings.EqualFold(bundle.String(), wanted) {
			return ops.Scope{Namespace: n.Name, Bundle: &bundle}, nil
		}
	}
	return ops.Scope{}, cmp.Or(err, errcode.Invalid.Errorf("namespace %s has no bundle %.50q", n.Name, wanted))
}

// findTopic need not exist, but its namespace must be served in this region.
func (s *services) findTopic(r *request) (ops.Topic, error) {
	name, err := r.topic()
	if err != nil {
		return ops.Topic{}, err
	}
	return s.ops.Reader.Find(r.ctx, name)
}

func (s *services) findPartitionedTopic(r *request) (ops.Topic, error) {
	t, err := s.findTopic(r)
	return t, cmp.Or(err, t.RequirePartitions())
}

func (s *services) findSubscription(r *request) (ops.Subscription, error) {
	t, err := s.findTopic(r)
	name, badName := r.subscription()
	return ops.Subscription{Topic: t, Name: name}, cmp.Or(err, badName)
}

func (s *services) findNode(r *request) (cluster.NodeStatus, error) {
	return s.nodeCalled(r.pathValues["node"])
}

func (s *services) nodeCalled(name string) (cluster.NodeStatus, error) {
	for _, node := range s.Node.RegisteredNodes() {
		if node.Name == name {
			return node, nil
		}
	}
	return cluster.NodeStatus{}, errcode.NotFound.Errorf("region %s has no node %.200q", s.Node.Region(), name)
}

// clientPosition adds the namespace's failover epoch to an id, unless the id is portable. Another node gets the id as
// it is stored.
func (s *services) clientPosition(r *request, id storage.Position) (storage.Position, error) {
	namespace, err := r.namespace()
	if err != nil || r.caller.Forwarded || id.Portable() {
		return id, err
	}
	epoch, err := s.Lookup.FailoverEpoch(r.ctx, namespace)
	return id.WithFailoverEpoch(epoch), err
}

func (s *services) clientMessageID(r *request, id topic.MessageID, err error) (topic.MessageID, error) {
	if err != nil {
		return id, err
	}
	shown, err := s.clientPosition(r, storage.Position{Ledger: id.Ledger, Entry: id.Entry})
	id.Ledger = shown.Ledger
	return id, err
}
