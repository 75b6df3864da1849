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

type Placement struct {
	// AckQuorum is how many bookies must sync an entry. There are then twice as
	// many members less one, as far as the region has them.
	AckQuorum int
	// Bookies says which nodes, or groups of them, may be members, and Policy names the rule that it comes from.
	Bookies func(node string) bool
	Policy  string
}

// Group is the nodes that an isolation policy allowed when a ledger was made. Repair keeps to them if it can.
type Group struct {
	Policy string   `json:"policy"`
	Nodes  []string `json:"nodes"`
}

// bookieSnapshot is the region's bookies at one moment, in random order apart from this node's, which is first.
type bookieSnapshot struct {
	quorum  Quorum
	bookies []bookieStatus
	group   *Group // that the bookies were narrowed to
	// policyCopies is the write quorum if a policy has set it, or else zero.
	policyCopies int
}

type bookieStatus struct {
	registration
	rackGroup string
	// problem is why the bookie should get no new ledger.
	problem error
	// down is what gossip says; lost, that it has been so for long enough to replace the bookie.
	down, lost bool
}

func (c bookieStatus) writable() bool { return c.problem == nil }

func (bw *BookieWatcher) snapshot() bookieSnapshot {
	s := bookieSnapshot{quorum: bw.quorum()}
	bw.mu.Lock()
	for _, l := range bw.registrations {
		s.bookies = append(s.bookies, bookieStatus{registration: l, problem: bw.writeErrors[l.ID]})
	}
	bw.mu.Unlock()

	rand.Shuffle(len(s.bookies), func(i, j int) { s.bookies[i], s.bookies[j] = s.bookies[j], s.bookies[i] })
	for i := range s.bookies {
		c, node := &s.bookies[i], s.bookies[i].ID.Node()
		c.Rack, c.rackGroup = bw.Racks.Effective(node, c.Rack), bw.Racks.of(node).Group
		if since, down := bw.node.DownSince(node); down {
			c.down, c.lost, c.problem = true, time.Since(since) > bw.repairDelay, fmt.Errorf("node %s is down", node)
		} else if c.Draining {
			c.problem = fmt.Errorf("node %s is being drained", node)
		} else if bw.isLocal(c.ID) {
			if err := bw.local.disk.Writable(); err != nil { // writeErrors has only the others'
				c.problem = fmt.Errorf("node %s: %w", node, err)
			}
			s.bookies[0], *c = *c, s.bookies[0]
		}
	}
	return s
}

// withPolicy narrows a snapshot to the bookies and the quorum that a policy asks for.
func (s bookieSnapshot) withPolicy(p Placement) bookieSnapshot {
	if p.Bookies != nil {
		s.bookies = slices.DeleteFunc(s.bookies, func(c bookieStatus) bool { return !p.allows(c.ID.Node(), c.rackGroup) })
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

// chooseEnsemble picks a new ledger's members: fit bookies, on as many racks as possible.
// With too few it names unfit ones too, which repair fills in when they return.
func (s bookieSnapshot) chooseEnsemble(urgent bool) ([]bookieStatus, error) {
	var fit, unfit []bookieStatus
	missing := errNotJoined
	if s.group != nil {
		missing = fmt.Errorf("the isolation policy %q allows only %d", s.group.Policy, len(s.bookies))
	}
	problem := missing
	for _, c := range s.bookies {
		if c.writable() || (urgent && errors.Is(c.problem, volume.ErrFull)) {
			fit = append(fit, c)
		} else {
			unfit, problem = append(unfit, c), c.problem
		}
	}
	if len(fit) < s.quorum.Ack {
		return nil, fmt.Errorf("too few bookies can take writes (%d, of %d needed): %w", len(fit), s.quorum.Ack, problem)
	}
	if len(s.bookies) < s.quorum.Write {
		return nil, fmt.Errorf("too few bookies for %d copies: %w", s.quorum.Write, missing)
	}
	return spreadAcrossRacks(spreadAcrossRacks(nil, fit, s.quorum.Write), unfit, s.quorum.Write), nil
}

// spreadAcrossRacks adds candidates to chosen until it holds count, each time the first from a least used rack.
func spreadAcrossRacks(chosen, candidates []bookieStatus, count int) []bookieStatus {
	onRack := map[string]int{}
	for _, c := range chosen {
		onRack[c.Rack]++
	}
	for len(chosen) < count && len(candidates) > 0 {
		best := slices.MinFunc(candidates, func(a, b bookieStatus) int { return cmp.Compare(onRack[a.Rack], onRack[b.Rack]) })
		chosen = append(chosen, best)
		onRack[best.Rack]++
		candidates = slices.DeleteFunc(candidates, func(c bookieStatus) bool { return c.ID == best.ID })
	}
	return chosen
}

// replacement returns a member that a closed ledger should do without, and the
// bookie to take its place. Every node with the same view gives the same answer.
func (s bookieSnapshot) replacement(l Ledger) (departing, successor bookie.ID) {
	var staying []bookieStatus
	for _, member := range l.Members {
		i := slices.IndexFunc(s.bookies, func(c bookieStatus) bool { return c.ID == member })
		if i >= 0 && !s.bookies[i].lost && !s.bookies[i].Draining {
			staying = append(staying, s.bookies[i])
		} else if departing == "" || i < 0 {
			departing = member // one that is gone for certain comes first
		}
	}
	if departing == "" {
		return "", ""
	}
	candidates := slices.DeleteFunc(slices.Clone(s.bookies), func(c bookieStatus) bool { return !c.writable() || slices.Contains(l.Members, c.ID) })
	if len(candidates) == 0 {
		return "", ""
	}
	if l.Group != nil {
		outside := func(c bookieStatus) bool { return !slices.Contains(l.Group.Nodes, c.ID.Node()) }
		if inside := slices.DeleteFunc(slices.Clone(candidates), outside); len(inside) > 0 {
			candidates = inside
		}
	}
	// The hash shares one bookie's ledgers out among the rest. A node with a new disk takes back its own.
	rank := func(c bookieStatus) uint64 {
		if c.ID.Node() == departing.Node() {
			return 0
		}
		hash := fnv.New64a()
		_, _ = fmt.Fprint(hash, l.ID, c.ID)
		return hash.Sum64()
	}
	slices.SortFunc(candidates, func(a, b bookieStatus) int { return cmp.Compare(rank(a), rank(b)) })
	return departing, spreadAcrossRacks(staying, candidates, len(staying)+1)[len(staying)].ID
}

// withPlacement returns a ledger's metadata, with the policy that placed it if there is one.
func (bw *BookieWatcher) withPlacement(l Ledger) map[string]string {
	racks := map[string]string{}
	for _, member := range l.Members {
		if rack := bw.Racks.Effective(member.Node(), bw.registration(member.Node()).Rack); rack != "" {
			racks[member.Node()] = rack
		}
	}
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

func (bw *BookieWatcher) isLocal(id bookie.ID) bool { return bw.local != nil && id == bw.local.ID }

// nearestFirst orders members for a read: this node's own, then those that are up.
func (bw *BookieWatcher) nearestFirst(members []bookie.ID) []bookie.ID {
	distance := func(id bookie.ID) int {
		switch {
		case bw.isLocal(id):
			return 0
		case bw.reachable(id):
			return 1
		}
		return 2
	}
	return slices.SortedStableFunc(slices.Values(members), func(a, b bookie.ID) int { return cmp.Compare(distance(a), distance(b)) })
}
