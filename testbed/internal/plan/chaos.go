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
	if p.AnyNodes {
		p.Nodes = []int{1, 1, 1, 3}[random.IntN(4)] // which gives each size about the same processor time
	}
	for _, step := range planned.Steps {
		if step.Verb != "chaos" {
			p.Steps = append(p.Steps, step)
			continue
		}
		rounds, _ := strconv.Atoi(step.Words[0])
		// The policy lasts for the whole drill, so it is drawn only for one that has no other step.
		if len(planned.Steps) == 1 && !p.Automatic() && len(p.Regions) >= autoFailoverRegions && random.IntN(2) == 0 {
			p.AutoFailover = shuffled(random, p.Regions)
			if random.IntN(4) > 0 {
				p.RemoteAcks = max(p.RemoteAcks, 1)
			}
		}
		// A region is small only before its first fault, so growth can only be the first round.
		if region := p.Regions[random.IntN(len(p.Regions))]; len(p.Steps) == 0 && p.Nodes > 1 && random.IntN(6) == 0 && !planned.Uses("grow") {
			p.addScript("grow " + region + "; repaired; kill " + p.NodesOf(region)[0] + "; progress; start " + region)
			rounds--
		}
		for range rounds {
			if p.Automatic() {
				p.addScript(p.automaticRound(random))
			} else {
				p.addScript(p.round(random))
			}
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

func shuffled(random *rand.Rand, names []string) []string {
	names = slices.Clone(names)
	random.Shuffle(len(names), func(i, j int) { names[i], names[j] = names[j], names[i] })
	return names
}

// automaticRound starts by making a region the home, which is the way back from the round before.
// It then loses that home, or does something that must not move it, or is a round like any other.
func (p *Plan) automaticRound(random *rand.Rand) string {
	list := shuffled(random, p.AutoFailover)
	home, standby, standbys := list[0], list[1], strings.Join(list[1:], " ")
	back := "failback " + home + ";"
	switch draw := random.IntN(6); {
	case draw < 3:
		losses := []episode{
			{"kill " + home, "start " + home},
			{"kill " + home, fmt.Sprintf("skew %s %+dm; start %s", home, []int{-7, 5}[random.IntN(2)], home)},
			{"pause " + home, "resume " + home},
			{"isolate " + home, "heal"},
			{"isolate-outbound " + home, "heal"},
			{"isolate-inbound " + home, "heal"},
		}
		if p.Nodes > 1 {
			losses = append(losses, episode{"kill-majority " + home, "start " + home})
		}
		if p.RemoteAcks > 0 {
			losses = append(losses, episode{"kill " + home + "; wipe " + home, "start " + home + "; repaired"})
		}
		loss := losses[random.IntN(len(losses))]
		return back + fmt.Sprintf("%s; home %s; %s; wait 1s; unmoved", loss.begin, standbys, loss.end)
	case draw < 4:
		blip, outlast := fmt.Sprintf("; wait %dms", 150*p.AfterSeconds), fmt.Sprintf("; wait %dms", 1500*p.AfterSeconds)
		harmless := []episode{
			{"pause " + home + blip, "resume " + home},
			{"isolate " + home + blip, "heal"},
			{"cut " + home + " " + standby + outlast, "heal"},
			{"cut-one-way " + home + " " + standby + outlast, "heal"},
			{"cut-one-way " + standby + " " + home + outlast, "heal"},
			{"kill " + standby + outlast, "start " + standby},
		}
		fault := harmless[random.IntN(len(harmless))]
		return back + fault.begin + ";" + fault.end + "; wait 1s; unmoved"
	}
	return back + p.round(random) + "; home " + strings.Join(list, " ")
}

// episode is a fault and its undoing, as steps with semicolons between them.
type episode struct{ begin, end string }

// round overlaps a fault of a region's nodes with one of the links. It stays within what the deployment
// promises to survive: a disk is harmed only while every ledger has its copies.
func (p *Plan) round(random *rand.Rand) string {
	regions := shuffled(random, p.Regions)
	here, there := regions[0], regions[len(regions)-1]
	nodes := shuffled(random, p.NodesOf(here))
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
	// It takes a consumer in another region to know that a message was copied.
	movable := here != there && !p.Automatic()
	if movable {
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
	switch draw := random.IntN(6); {
	case movable && draw == 0:
		// A move needs both regions whole, so the fault comes between it and its undo.
		outer = episode{"failover " + here + " " + there, "progress; failback " + here}
	case movable && draw == 1:
		// The clients turn up in the other region, and later at home, with no command.
		inner = episode{"kill " + here + "; repoint " + here + " " + there + "; progress", "start " + here}
		outer.end += "; progress; repoint " + here + " " + here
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
