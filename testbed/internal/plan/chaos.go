package plan

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"
)

// Expand returns the plan with each `chaos` step replaced by rounds of faults drawn from random.
func (p Plan) Expand(random *rand.Rand) Plan {
	planned := p
	p.Steps = nil
	for _, step := range planned.Steps {
		if step.Verb != "chaos" {
			p.Steps = append(p.Steps, step)
			continue
		}
		rounds, _ := strconv.Atoi(step.Words[0])
		// A region is small only before its first fault, so growth can only be the first round.
		if region := p.Regions[random.IntN(len(p.Regions))]; len(p.Steps) == 0 && p.Nodes > 1 && random.IntN(6) == 0 && !planned.Uses("grow") {
			p.addScript("grow " + region + "; repaired; kill " + p.NodesOf(region)[0] + "; progress; start " + region)
			rounds--
		}
		for range rounds {
			p.addScript(p.round(random))
		}
	}
	return p
}

// addScript adds steps that have semicolons between them.
func (p *Plan) addScript(script string) {
	for line := range strings.FieldsFuncSeq(script, func(r rune) bool { return r == ';' }) {
		if err := p.Add(line); err != nil {
			panic(err)
		}
	}
}

// episode is a fault and its undoing, as steps with semicolons between them.
type episode struct{ begin, end string }

// round overlaps a fault of a region's nodes with one of the links. It stays within what the deployment
// promises to survive: a disk is harmed only while every ledger has its copies.
func (p *Plan) round(random *rand.Rand) string {
	regions := slices.Clone(p.Regions)
	random.Shuffle(len(regions), func(i, j int) { regions[i], regions[j] = regions[j], regions[i] })
	here, there := regions[0], regions[len(regions)-1]
	nodes := p.NodesOf(here)
	random.Shuffle(len(nodes), func(i, j int) { nodes[i], nodes[j] = nodes[j], nodes[i] })
	node := nodes[0]

	onNodes := []episode{
		{"kill " + here, "start " + here},
		{"pick owner " + here + "; kill it", "start it"},
		{"pick owner " + here + "; pause it", "resume it"},
		{"stop " + node, "start " + node},
		{"isolate " + node, "heal"},
		{"kill-majority " + here, "start " + here},
		{"starve " + here, "relieve " + here},
		{"fill-metadata " + here, "free-metadata"},
	}
	damaged := episode{"repaired; kill " + here + "; damage " + here + " copied", "start " + here}
	if here != there {
		onNodes = append(onNodes, damaged)
	}
	if p.Nodes > 1 {
		pair := node + " " + nodes[1]
		onNodes = append(onNodes,
			episode{"starve " + node, "relieve " + node},
			episode{"stop " + node + "; copy " + node + "; start " + node + "; progress; repaired; stop " + node + "; put-back " + node, "start " + node + "; repaired"},
			episode{"cut " + pair, "heal"},
			episode{"cut-one-way " + pair, "heal"},
			episode{"repaired; kill " + node + "; wipe " + node, "start " + node + "; repaired"},
			episode{"repaired; stop " + node + "; corrupt " + node, "start " + node + "; repaired"},
		)
	}
	onLinks := []episode{{}}
	if pair := here + " " + there; here != there {
		onLinks = append(onLinks, episode{"cut " + pair, "heal"}, episode{"cut-one-way " + pair, "heal"}, episode{"cut-one-way " + there + " " + here, "heal"})
	}
	inner, outer := onNodes[random.IntN(len(onNodes))], onLinks[random.IntN(len(onLinks))]
	if here != there && random.IntN(6) == 0 {
		// A move needs both regions whole, so the fault comes between it and its undo.
		outer = episode{"failover " + here + " " + there, "progress; failback " + here}
	}
	change := fmt.Sprintf("policy %s maxConsumersPerTopic %d", there, 100+random.IntN(900))
	wait := fmt.Sprintf("wait %dms", 500+random.IntN(5500))
	if inner.end == outer.end {
		outer.end = ""
	}
	if inner == damaged {
		outer.end += "; repaired" // which takes the link, and the next round may cut that
	}
	return strings.Join([]string{outer.begin, change, inner.begin, wait, inner.end, outer.end, "progress"}, ";")
}
