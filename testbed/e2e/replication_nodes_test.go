package e2e

import (
	"fmt"
	"testing"
)

// awaitCopies waits until a follower in another region has messages that have yet to be sent.
func (f *follower) awaitCopies(s *stream) {
	s.t.Helper()
	f.await(s, s.sent.Load()+50)
}

func TestReplicationFollowsTheOwners(t *testing.T) {
	t.Parallel()
	d, here, there := upTwoOfThree(t)
	here[0].deduplicate("public/global", true)
	s := here.any().startStream("public/global/moving")
	live := there.any().follow(s.topic, "live", true)
	for _, c := range []cluster{here, there} {
		c[0].unloadBundleOf(s.topic)
		live.awaitCopies(s)
		for _, down := range []string{"stop", "kill"} {
			owner := c.owner(s.topic).Name
			d.fault(down, owner)
			live.awaitCopies(s)
			d.fault("start", owner)
			c.awaitAllAlive()
		}
	}
	s.finish().expectExact(there.any())
	live.expectExact(s)
}

// The link stays with a server for as long as that lives, so whichever was dialled first dies while in use.
func TestReplicationOutlivesTheDialledServer(t *testing.T) {
	t.Parallel()
	d, here, there := upTwoOfThree(t)
	here[0].deduplicate("public/global", true)
	s := here.any().startStream("public/global/dialled")
	live := there.any().follow(s.topic, "live", true)
	for _, n := range there {
		live.awaitCopies(s)
		d.fault("kill", n.Name)
		live.awaitCopies(s)
		d.fault("start", n.Name)
		there.awaitAllAlive()
	}
	s.finish().expectExact(there.any())
	live.expectExact(s)
}

// The sender never hears that its copies were stored, so it offers them again to a target that has reloaded.
func TestTargetThatReloadsStoresNothingTwice(t *testing.T) {
	t.Parallel()
	d, here, there := upTwoOfThree(t)
	for i, round := range []struct{ deduplicate, kill bool }{{true, false}, {true, true}, {false, false}, {false, true}} {
		for _, c := range []cluster{here, there} {
			c[0].deduplicate("public/global", round.deduplicate)
		}
		topic := fmt.Sprint("public/global/reloaded-", i)
		there.any().subscribe(topic).Close()
		s := here.any().startStream(topic)
		stored := func() int64 { return there[0].stats(topic).Subscriptions[subscription].MsgBacklog }

		// A link that hears nothing is soon given up, so on a slow machine it may take another cut to get copies across.
		for unconfirmed := false; !unconfirmed; {
			d.fault("heal")
			before := stored()
			eventually(t, func() error { return equal("copies come", stored() > before, true) })
			d.fault("cut-one-way", eu, west)
			before = stored()
			eventually(t, func() error {
				unconfirmed = stored() > before
				return equal("copies come, or the link is down", unconfirmed || !here[0].stats(topic).Replication[eu].Connected, true)
			})
		}
		s.finish()

		if owner := there.owner(topic).Name; round.kill {
			d.fault("kill", owner)
			d.fault("start", owner)
			there.awaitAllAlive()
		} else {
			check(t, there[0].admin().Topics().Unload(topicName(t, topic)))
		}
		d.fault("heal")
		eventually(t, func() error { return equal("backlog", here[0].backlogTo(eu, topic), 0) })
		s.finish().expectExact(there.any())
	}
}
