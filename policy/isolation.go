package policy

import (
	"cmp"
	"context"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/policy/internal/record"
)

// A region's isolation policies are fields of its record.
const isolationPrefix = "isolation/"

// IsolationPolicy pins namespaces to some of a region's brokers. Each pattern is a regular expression
// for a whole name: of a namespace with its tenant, or of a node.
type IsolationPolicy struct {
	Namespaces []string `json:"namespaces"`
	Primary    []string `json:"primary"`   // brokers that serve these namespaces, and none without a policy
	Secondary  []string `json:"secondary"` // brokers that serve them while too few of those are up
	// MinAvailable holds the parameters of Pulsar's min_available policy. Its min_limit says how few is
	// too few; usage_threshold is only kept.
	MinAvailable map[string]string `json:"failover,omitempty"`
	// UnloadScope is only kept: whatever is in the wrong place moves, and nothing else.
	UnloadScope UnloadScope `json:"unloadScope,omitempty"`
}

// UnloadScope says which namespaces Pulsar unloads when an isolation policy changes.
type UnloadScope string

// Constants has the scopes in Pulsar's order.
func (UnloadScope) Constants() []string { return []string{"all_matching", "none", "changed"} }

func (p IsolationPolicy) Matches(node string) (primary, secondary bool) {
	matches := func(pattern string) bool {
		re, err := compileWhole(pattern)
		return err == nil && re.MatchString(node)
	}
	return slices.ContainsFunc(p.Primary, matches), slices.ContainsFunc(p.Secondary, matches)
}

// Isolation says which of this region's nodes a namespace may use. A nil function allows them all.
type Isolation struct {
	Policy           string // names what set the limits, and changes when the choice of bookies does
	Brokers, Bookies func(node string) bool

	standby    func(node string) bool // of the Brokers, those that serve only while too few others are up
	minPrimary int
}

// MayOwn reports whether a broker may own the namespace's bundles while these brokers are up.
func (i Isolation) MayOwn(node string, up []string) bool {
	if i.standby == nil || !i.standby(node) {
		return i.Brokers == nil || i.Brokers(node)
	}
	primaries := 0
	for _, other := range up {
		if i.Brokers(other) && !i.standby(other) {
			primaries++
		}
	}
	return primaries < i.minPrimary
}

type IsolationPolicies struct {
	store    *store
	patterns sync.Map // compiled, by their text
}

// Of returns the limits on a namespace in this region. Of the isolation policies that match it,
// the first by name holds.
func (ip *IsolationPolicies) Of(name names.Namespace) Isolation {
	var isolation Isolation
	var reserved []string
	policies := ip.List(ip.store.region)
	for _, policyName := range slices.Sorted(maps.Keys(policies)) {
		p := policies[policyName]
		if ip.matcher(p.Namespaces)(name.String()) {
			isolation = Isolation{Policy: policyName, Brokers: ip.matcher(slices.Concat(p.Primary, p.Secondary))}
			primary, secondary := ip.matcher(p.Primary), ip.matcher(p.Secondary)
			isolation.standby = func(node string) bool { return secondary(node) && !primary(node) }
			isolation.minPrimary, _ = p.minPrimary() // it was checked when it was set
			break
		}
		reserved = append(reserved, p.Primary...)
	}
	if isolation.Brokers == nil && len(reserved) > 0 {
		isReserved := ip.matcher(reserved)
		isolation.Brokers = func(node string) bool { return !isReserved(node) }
	}
	r, _ := ip.store.find(namespacePath(name))
	if affinity := record.Value[*BookieAffinity](r, bookieAffinityPolicy); affinity != nil {
		isolation.Policy = "bookieAffinity:" + strings.Join(affinity.patterns(), ",")
		isolation.Bookies = ip.matcher(affinity.patterns())
	}
	return isolation
}

func compileWhole(pattern string) (*regexp.Regexp, error) {
	if _, err := regexp.Compile(pattern); err != nil { // alone, or it could close the group below
		return nil, err
	}
	return regexp.Compile("^(?:" + pattern + ")$")
}

// matcher keeps what it compiles until the catalog changes, because balancing asks about every bundle and node.
func (ip *IsolationPolicies) matcher(patterns []string) func(name string) bool {
	var compiled []*regexp.Regexp
	for _, pattern := range patterns {
		if cached, ok := ip.patterns.Load(pattern); ok {
			compiled = append(compiled, cached.(*regexp.Regexp))
		} else if re, err := compileWhole(pattern); err == nil {
			ip.patterns.Store(pattern, re)
			compiled = append(compiled, re)
		}
	}
	return func(name string) bool {
		return slices.ContainsFunc(compiled, func(re *regexp.Regexp) bool { return re.MatchString(name) })
	}
}

func checkPatterns(patterns []string) error {
	if err := checkStringList("patterns", patterns); err != nil {
		return err
	}
	for _, pattern := range patterns {
		if _, err := compileWhole(pattern); err != nil {
			return errcode.Invalid.Errorf("%q is not a regular expression: %v", pattern, err)
		}
	}
	return nil
}

func (b BookieAffinity) patterns() []string {
	return strings.FieldsFunc(b.Primary+","+b.Secondary, func(r rune) bool { return r == ',' || r == ' ' })
}

func (b BookieAffinity) check() error {
	return cmp.Or(checkPatterns(b.patterns()),
		require(strings.Trim(b.Primary, ", ") != "", `bookkeeperAffinityGroupPrimary must name bookies, as in "ssd-.*" or "n1,n2,n3"`))
}

func (ip *IsolationPolicies) List(region string) map[string]IsolationPolicy {
	r, _ := ip.store.find(regionPath(region))
	return fieldsUnder[IsolationPolicy](r, isolationPrefix)
}

// Set makes or replaces one of a region's isolation policies, or with nil removes it.
func (ip *IsolationPolicies) Set(ctx context.Context, region, name string, p *IsolationPolicy) error {
	if err := cmp.Or(checkName("isolation policy", name), p.check()); err != nil {
		return err
	}
	return ip.store.update(ctx, regionPath(region), func(r record.Record) (record.Record, error) {
		if _, held := ip.List(region)[name]; p == nil && !held {
			return r, nil
		}
		return ip.store.setFields(r, fields{isolationPrefix + name: p}), nil
	})
}

func (p IsolationPolicy) minPrimary() (int, error) {
	text := cmp.Or(p.MinAvailable["min_limit"], "1")
	limit, err := strconv.Atoi(text)
	return max(limit, 1), require(err == nil && limit >= 0, "min_limit is a number of brokers, not %.100q", text)
}

func (p *IsolationPolicy) check() error {
	if p == nil {
		return nil
	}
	_, err := p.minPrimary()
	return cmp.Or(err,
		errcode.Malformed.Wrap(require(len(p.Namespaces) > 0, `an isolation policy needs namespaces, such as ["acme/.*"]`)),
		errcode.Malformed.Wrap(require(len(p.Primary) > 0, `an isolation policy needs primary brokers, such as ["acme-.*"]`)),
		require(p.UnloadScope == "" || slices.Contains(p.UnloadScope.Constants(), string(p.UnloadScope)), "unload_scope is one of %v", p.UnloadScope.Constants()),
		require(len(record.Marshal(p)) <= maxValueBytes, "an isolation policy can have at most %d bytes", maxValueBytes),
		checkPatterns(slices.Concat(p.Namespaces, p.Primary, p.Secondary)))
}
