package admin

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"strings"

	"github.com/geminga-mq/geminga/broker/internal/adminrpc"
	"github.com/geminga-mq/geminga/broker/internal/events"
	"github.com/geminga-mq/geminga/broker/internal/ops"
	"github.com/geminga-mq/geminga/broker/internal/stats"
	"github.com/geminga-mq/geminga/broker/internal/status"
	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/policy"
)

// searchHandlers list topics and namespaces with their rates and backlogs, but only those whose stats the caller may
// read. Each broker searches and sorts its own topics from memory, and sends on no more than could be on the page.
type searchHandlers struct{ *services }

func (h *searchHandlers) routes() []route {
	return []route{
		on(get+gemingaV1+"/namespaces", authenticated, h.listNamespaceLoads),
		on(get+gemingaV1+"/topics", authenticated, with((*request).topicSearch, h.searchTopics)),
	}
}

const (
	defaultPage, maxPage = 50, 1000
	maxWords, maxMatches = 16, 5
)

var domainStripper = strings.NewReplacer("non-persistent://", "", "persistent://", "")

// load describes one topic, or the sum of several.
type load struct {
	traffic
	Subscriptions int `json:"subscriptionCount"`
	// Backlog counts the entries that durable subscriptions have yet to ack, and ReplicationBacklog those that peers have yet to get.
	Backlog            int64 `json:"backlog"`
	ReplicationBacklog int64 `json:"replicationBacklog"`
	StorageSize        int64 `json:"storageSize"`
}

func loadOf(s stats.Topic) load {
	l := load{Subscriptions: len(s.Subscriptions), StorageSize: s.StorageSize}
	l.add(s)
	for _, subscription := range s.Subscriptions {
		if subscription.IsDurable {
			l.Backlog += subscription.MsgBacklog
		}
	}
	for _, peer := range s.Replication {
		l.ReplicationBacklog += peer.ReplicationBacklog
	}
	return l
}

func (l load) plus(m load) load {
	return load{
		traffic{l.Plus(m.Rates), l.Producers + m.Producers, l.Consumers + m.Consumers, l.Topics + m.Topics},
		l.Subscriptions + m.Subscriptions, l.Backlog + m.Backlog, l.ReplicationBacklog + m.ReplicationBacklog, l.StorageSize + m.StorageSize,
	}
}

type topicLoad struct {
	Topic string `json:"topic"`
	Node  string `json:"node,omitempty"` // none for a partition that has never been used
	// Matches are the subscriptions, consumers and producers that the search found.
	Matches []string `json:"matches,omitempty"`
	load
}

// topicOrders maps each value of the query's sort to its key. The largest key comes first, and ties go by name.
var topicOrders = map[string]func(*load) float64{
	"name":               func(*load) float64 { return 0 },
	"msgRateIn":          func(l *load) float64 { return l.MsgRateIn },
	"msgRateOut":         func(l *load) float64 { return l.MsgRateOut },
	"backlog":            func(l *load) float64 { return float64(l.Backlog) },
	"replicationBacklog": func(l *load) float64 { return float64(l.ReplicationBacklog) },
	"storageSize":        func(l *load) float64 { return float64(l.StorageSize) },
}

type topicSearch struct {
	words             []string // in lower case
	tenant, namespace string
	sortKey           func(*load) float64
	offset, limit     int
}

func (r *request) topicSearch() (topicSearch, error) {
	// A full name may be pasted in. Matching its domain would have "ten" find every topic.
	words := strings.Fields(domainStripper.Replace(strings.ToLower(r.query.Get("search"))))
	s := topicSearch{words: words, tenant: r.query.Get("tenant"), namespace: r.query.Get("namespace")}
	if len(words) > maxWords {
		return s, errcode.Invalid.Errorf("a search has at most %d words, not %d", maxWords, len(words))
	}
	order := cmp.Or(r.query.Get("sort"), "name")
	s.sortKey = topicOrders[order]
	if s.sortKey == nil {
		return s, errcode.Invalid.Errorf("sort is one of %s, not %.50q", strings.Join(slices.Sorted(maps.Keys(topicOrders)), ", "), order)
	}
	offset, badOffset := r.intQueryOr("offset", 0, 0)
	limit, err := r.intQueryOr("limit", defaultPage, 0)
	if limit > maxPage {
		err = errcode.Invalid.Errorf("limit is at most %d, not %d", maxPage, limit)
	}
	s.offset, s.limit = int(min(offset, 1<<30)), int(limit)
	return s, cmp.Or(badOffset, err)
}

func (s *topicSearch) covers(n names.Namespace) bool {
	return (s.tenant == "" || s.tenant == n.Tenant) && (s.namespace == "" || s.namespace == n.String())
}

// match reports whether each word is in the topic's name, or in that of one of its subscriptions or clients.
func (s *topicSearch) match(name names.Topic, state stats.Topic) (matches []string, found bool) {
	for _, word := range s.words {
		if strings.Contains(strings.ToLower(name.Namespace.String()+"/"+name.Local), word) {
			continue
		}
		before := len(matches)
		try := func(kind, name string) {
			if strings.Contains(strings.ToLower(name), word) {
				matches = append(matches, kind+" "+name)
			}
		}
		for _, p := range state.Publishers {
			try("producer", p.ProducerName)
		}
		for name, subscription := range state.Subscriptions {
			try("subscription", name)
			for _, c := range subscription.Consumers {
				try("consumer", c.ConsumerName)
			}
		}
		if len(matches) == before {
			return nil, false
		}
	}
	slices.Sort(matches)
	matches = slices.Compact(matches)
	return matches[:min(len(matches), maxMatches)], true
}

type searchResults struct {
	Topics     []topicLoad
	Namespaces map[string]load // of all that were found, though Topics is cut short
	Loaded     int             // topics that were looked at, whoever's they are
}

func (f *searchResults) addIfMatches(s *topicSearch, name names.Topic, node string, state stats.Topic) {
	if matches, found := s.match(name, state); found {
		l, namespace := loadOf(state), name.Namespace.String()
		f.Topics = append(f.Topics, topicLoad{Topic: name.String(), Node: node, Matches: matches, load: l})
		f.Namespaces[namespace] = f.Namespaces[namespace].plus(l)
	}
}

func (f *searchResults) sortAndTruncate(s *topicSearch) {
	if s.limit > 0 {
		slices.SortFunc(f.Topics, func(a, b topicLoad) int {
			return cmp.Or(cmp.Compare(s.sortKey(&b.load), s.sortKey(&a.load)), strings.Compare(a.Topic, b.Topic))
		})
	}
	f.Topics = f.Topics[:min(len(f.Topics), s.offset+s.limit)]
}

func (h *searchHandlers) visibleInSearch(r *request, s *topicSearch, name names.Topic) bool {
	return s.covers(name.Namespace) && !events.IsTopic(name) && h.Catalog.Permissions.May(r.caller.Identity, name, policy.Produce, policy.Consume)
}

// searchRegion searches the region, or for another node, this broker.
func (h *searchHandlers) searchRegion(r *request, s *topicSearch) (all searchResults, complete bool) {
	local := func() searchResults {
		loaded, node := h.Topics.Loaded(), h.Node.Self().Name
		f := searchResults{Namespaces: map[string]load{}, Loaded: len(loaded)}
		for _, t := range loaded {
			if h.visibleInSearch(r, s, t.Name()) {
				f.addIfMatches(s, t.Name(), node, stats.Of(t))
			}
		}
		f.sortAndTruncate(s)
		return f
	}
	parts, complete := status.QueryBrokers(r.ctx, h.reporter, r.caller, r.line(), local, func(part searchResults) int { return part.Loaded })
	if r.caller.Forwarded {
		return parts[0], complete
	}
	all.Namespaces = map[string]load{}
	for _, part := range parts {
		all.Topics = append(all.Topics, part.Topics...)
		for namespace, l := range part.Namespaces {
			all.Namespaces[namespace] = all.Namespaces[namespace].plus(l)
		}
	}
	unused, err := h.unusedPartitions(r, s)
	for _, name := range unused {
		all.addIfMatches(s, name, "", stats.Topic{})
	}
	all.sortAndTruncate(s)
	return all, complete && err == nil
}

// unusedPartitions exist in the catalog alone: a partition gets its log when it is first used.
func (h *searchHandlers) unusedPartitions(r *request, s *topicSearch) ([]names.Topic, error) {
	var partitions []names.Topic
	for _, n := range h.Catalog.Namespaces.Of(h.Catalog.Tenants.Names()) {
		if !s.covers(n.Name) || !n.ServedIn(h.Node.Region()) {
			continue
		}
		for _, parent := range h.Catalog.Partitions.Topics(n.Name) {
			if h.visibleInSearch(r, s, parent) {
				partitions = append(partitions, ops.Topic{Name: parent, Partitions: h.Catalog.Partitions.Count(parent)}.Logs()...)
			}
		}
	}
	if len(partitions) == 0 {
		return nil, nil
	}
	ctx, cancel := context.WithTimeout(r.ctx, adminrpc.QueryTimeout)
	defer cancel()
	logs, err := h.Storage.Logs(ctx, "")
	if err != nil {
		return nil, err
	}
	slices.Sort(logs)
	return slices.DeleteFunc(partitions, func(name names.Topic) bool {
		_, used := slices.BinarySearch(logs, name.LogName())
		return used
	}), nil
}

func (h *searchHandlers) searchTopics(r *request, s topicSearch) (any, error) {
	found, complete := h.searchRegion(r, &s)
	if r.caller.Forwarded {
		return found, nil
	}
	var total load
	for _, l := range found.Namespaces {
		total = total.plus(l)
	}
	return jsonObject{"topics": nonNilSlice(found.Topics[min(s.offset, len(found.Topics)):]), "total": total, "partial": !complete}, nil
}

type namespaceLoad struct {
	Namespace   string   `json:"namespace"`
	ServedHere  bool     `json:"servedHere"`
	Replication []string `json:"replication,omitempty"` // for the tenant's admins
	load
}

func (h *searchHandlers) listNamespaceLoads(r *request) (any, error) {
	found, complete := h.searchRegion(r, &topicSearch{})
	if r.caller.Forwarded {
		return found, nil
	}
	rows := []namespaceLoad{}
	for _, n := range h.Catalog.Namespaces.Of(h.Catalog.Tenants.Names()) {
		l, used := found.Namespaces[n.Name.String()]
		if !used && !h.Catalog.Permissions.MayList(r.caller.Identity, n.Name) {
			continue
		}
		row := namespaceLoad{Namespace: n.Name.String(), ServedHere: n.ServedIn(h.Node.Region()), load: l}
		if h.Catalog.Permissions.Administers(r.caller.Identity, n.Name.Tenant) {
			row.Replication = n.Replication
		}
		rows = append(rows, row)
	}
	return jsonObject{"namespaces": rows, "partial": !complete}, nil
}
