package ledger

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"hash/fnv"
	"maps"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/geminga-mq/geminga/storage/internal/bookie"
	"github.com/geminga-mq/geminga/storage/internal/volume"
)

const placementKey = "EnsemblePlacementPolicyConfig"

var errNotJoined = errors.New("no more have joined the region")

// Placement is what a policy asks of new ledgers. Its zero value asks nothing.
type Placement struct {
	// AckQuorum is how many bookies must sync an entry. There are then twice as
	// many members less one, as far as the region has them.
	AckQuorum int
	// Bookies says which nodes may be members, and Policy names the rule that it comes from.
	Bookies func(node string) bool
	Policy  string
}

// Group is the nodes that an isolation policy allowed when a ledger was made. Repair keeps to them if it can.
type Group struct {
	Policy string   `json:"policy"`
	Nodes  []string `json:"nodes"`
}

// survey is the region's bookies at one moment, in random order apart from this node's, which is first.
type survey struct {
	quorum  Quorum
	bookies []condition
	group   *Group // that the bookies were narrowed to
	// policyCopies is the write quorum if a policy has set it, or else zero.
	policyCopies int
}

type condition struct {
	listing
	// trouble is why the bookie should get no new ledger.
	trouble error
	// down is what gossip says; lost, that it has been so for long enough to replace the bookie.
	down, lost bool
}

func (c condition) fit() bool { return c.trouble == nil }

func (r *Roster) survey() survey {
	s := survey{quorum: r.quorum()}
	r.mu.Lock()
	for _, l := range r.listings {
		s.bookies = append(s.bookies, condition{listing: l, trouble: r.refusals[l.ID]})
	}
	r.mu.Unlock()

	rand.Shuffle(len(s.bookies), func(i, j int) { s.bookies[i], s.bookies[j] = s.bookies[j], s.bookies[i] })
	for i := range s.bookies {
		c, node := &s.bookies[i], s.bookies[i].ID.Node()
		if since, down := r.node.DownSince(node); down {
			c.down, c.lost, c.trouble = true, time.Since(since) > r.repairDelay, fmt.Errorf("node %s is down", node)
		} else if c.Draining {
			c.trouble = fmt.Errorf("node %s is being drained", node)
		} else if r.isLocal(c.ID) {
			if c.trouble = r.local.Writable(); c.trouble != nil {
				c.trouble = fmt.Errorf("node %s: %w", node, c.trouble)
			}
			s.bookies[0], *c = *c, s.bookies[0]
		}
	}
	return s
}

// under narrows a survey to what a policy allows.
func (s survey) under(p Placement) survey {
	if p.Bookies != nil {
		s.bookies = slices.DeleteFunc(s.bookies, func(c condition) bool { return !p.Bookies(c.ID.Node()) })
		s.group = &Group{Policy: p.Policy}
		for _, c := range s.bookies {
			s.group.Nodes = append(s.group.Nodes, c.ID.Node())
		}
		slices.Sort(s.group.Nodes)
	}
	if p.AckQuorum > 0 {
		s.quorum = Quorum{Write: max(min(2*p.AckQuorum-1, len(s.bookies)), p.AckQuorum), Ack: p.AckQuorum}
		s.policyCopies = s.quorum.Write
	}
	return s
}

// choose picks a new ledger's members: fit bookies, on as many racks as possible.
// With too few it names unfit ones too, which repair fills in when they return.
func (s survey) choose(urgent bool) ([]condition, error) {
	var fit, unfit []condition
	missing := errNotJoined
	if s.group != nil {
		missing = fmt.Errorf("the isolation policy %q allows only %d", s.group.Policy, len(s.bookies))
	}
	trouble := missing
	for _, c := range s.bookies {
		if c.fit() || (urgent && errors.Is(c.trouble, volume.ErrFull)) {
			fit = append(fit, c)
		} else {
			unfit, trouble = append(unfit, c), c.trouble
		}
	}
	if len(fit) < s.quorum.Ack {
		return nil, fmt.Errorf("too few bookies can take writes (%d, of %d needed): %w", len(fit), s.quorum.Ack, trouble)
	}
	if len(s.bookies) < s.quorum.Write {
		return nil, fmt.Errorf("too few bookies for %d copies: %w", s.quorum.Write, missing)
	}
	return spread(spread(nil, fit, s.quorum.Write), unfit, s.quorum.Write), nil
}

// spread adds candidates to chosen until it holds count, each time the first from a least used rack.
func spread(chosen, candidates []condition, count int) []condition {
	onRack := map[string]int{}
	for _, c := range chosen {
		onRack[c.Rack]++
	}
	for len(chosen) < count && len(candidates) > 0 {
		best := slices.MinFunc(candidates, func(a, b condition) int { return cmp.Compare(onRack[a.Rack], onRack[b.Rack]) })
		chosen = append(chosen, best)
		onRack[best.Rack]++
		candidates = slices.DeleteFunc(candidates, func(c condition) bool { return c.ID == best.ID })
	}
	return chosen
}

// replacement returns a member that a closed ledger should do without, and the
// bookie to take its place. Every node with the same view gives the same answer.
func (s survey) replacement(l Ledger) (leaver, heir bookie.ID) {
	var staying, candidates []condition
	for _, member := range l.Members {
		i := slices.IndexFunc(s.bookies, func(c condition) bool { return c.ID == member })
		if i >= 0 && !s.bookies[i].lost && !s.bookies[i].Draining {
			staying = append(staying, s.bookies[i])
		} else if leaver == "" || i < 0 {
			leaver = member // one that is gone for certain comes first
		}
	}
	if leaver == "" {
		return "", ""
	}
	for _, c := range s.bookies {
		if c.fit() && !slices.Contains(l.Members, c.ID) {
			candidates = append(candidates, c)
		}
	}
	if l.Group != nil {
		outside := func(c condition) bool { return !slices.Contains(l.Group.Nodes, c.ID.Node()) }
		if inside := slices.DeleteFunc(slices.Clone(candidates), outside); len(inside) > 0 {
			candidates = inside
		}
	}
	// The hash shares one bookie's ledgers out among the rest. A node with a new disk takes back its own.
	rank := func(c condition) uint64 {
		if c.ID.Node() == leaver.Node() {
			return 0
		}
		hash := fnv.New64a()
		_, _ = fmt.Fprint(hash, l.ID, c.ID)
		return hash.Sum64()
	}
	slices.SortFunc(candidates, func(a, b condition) int { return cmp.Compare(rank(a), rank(b)) })
	if chosen := spread(staying, candidates, len(staying)+1); len(chosen) > len(staying) {
		return leaver, chosen[len(staying)].ID
	}
	return "", ""
}

// withPlacement returns a ledger's metadata, with the policy that placed it if there is one.
func (r *Roster) withPlacement(l Ledger) map[string]string {
	racks := map[string]string{}
	r.mu.Lock()
	for _, member := range l.Members {
		if rack := r.listings[member.Node()].Rack; rack != "" {
			racks[member.Node()] = rack
		}
	}
	r.mu.Unlock()

	class, properties := "rack-aware", map[string]any{}
	if len(racks) > 0 {
		properties["racks"] = racks
	}
	if l.Group != nil {
		class, properties["policy"], properties["nodes"] = "isolated", l.Group.Policy, l.Group.Nodes
	}
	metadata := maps.Clone(l.Metadata)
	delete(metadata, placementKey)
	if len(properties) > 0 {
		policy, _ := json.Marshal(map[string]any{"policyClass": class, "properties": properties})
		metadata[placementKey] = string(policy)
	}
	return metadata
}

func (r *Roster) isLocal(id bookie.ID) bool { return r.local != nil && id == r.local.ID }

// nearestFirst orders members for a read: this node's own, then those that are up.
func (r *Roster) nearestFirst(members []bookie.ID) []bookie.ID {
	distance := func(id bookie.ID) int {
		switch {
		case r.isLocal(id):
			return 0
		case r.reachable(id):
			return 1
		}
		return 2
	}
	return slices.SortedStableFunc(slices.Values(members), func(a, b bookie.ID) int { return cmp.Compare(distance(a), distance(b)) })
}
