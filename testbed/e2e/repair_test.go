package e2e

import (
	"cmp"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

func TestEachNodeIsKilledWipedAndRestarted(t *testing.T) {
	t.Parallel()
	d, c := upThree(t)
	c[0].deduplicate("public/default", true)
	const quiet = "public/default/quiet" // nothing touches it once the wiping starts
	old := numbered("old", 100, 1000)
	c.any().subscribe(quiet).Close()
	c.any().publish(quiet, old...)
	c.any().upload(quiet, "")
	s := c.any().startStream("public/default/busy")
	live := c.any().follow(s.topic, "live", true)

	for _, n := range c {
		d.fault("kill", n.Name)
		d.fault("wipe", n.Name)
		s.advance()
		d.fault("start", n.Name)
		c.awaitAllAlive()
		n.awaitAllCopies()
	}
	s.finish().expectExact(c.any())
	live.expectExact(s)
	c.any().expect(quiet, old...)
	awaitSchemas(quiet, 1, c...)
}

func TestCorruptionIsNeverDeliveredAndIsRepaired(t *testing.T) {
	t.Parallel()
	// After a stop nobody reads, so the node has to find the damage by itself.
	for down, readAtOnce := range map[string]bool{"stop": false, "kill": true} {
		t.Run(down, func(t *testing.T) {
			t.Parallel()
			d, c := upThree(t)
			const topic, size = "public/default/damaged", 2000
			texts := numbered("message", 300, size)
			c.any().subscribe(topic).Close()
			c.any().publish(topic, texts...)
			c[0].awaitAllCopies()
			victim := c.owner(topic)
			run(t, geminga(t, "fault", "--dir", d.dir, "corrupt", victim.Name), "").fails(1, "while it runs")

			d.fault(down, victim.Name)
			var hit int
			_, err := fmt.Sscanf(d.fault("corrupt", victim.Name), victim.Name+": flipped bytes in %d", &hit)
			check(t, err)
			hit-- // the first is the short message with which `up` proves itself
			d.fault("start", victim.Name)
			if readAtOnce {
				hit--                   // the last may lie past the confirmed end, where recovery writes it again and repair need not
				c.moveTo(victim, topic) // an owner reads its own copy first
				c.any().expect(topic, texts...)
			}
			eventually(t, func() error {
				if copied := int(victim.metric("geminga_repair_copied_bytes_total")); copied < hit*size {
					return fmt.Errorf("%d bytes are repaired, of %d messages", copied, hit)
				}
				return nil
			})
			victim.awaitLedgers(topic, "closed and whole", func(l ledgerInfo) bool { return l.State == "CLOSED" && !l.UnderReplicated })

			// The others keep their metadata, since a region needs that of two nodes, and lose their ledgers.
			d.fault("stop", west)
			for _, n := range c.without(victim.Name) {
				check(t, os.RemoveAll(filepath.Join(n.Dir, "data", "ledgers")))
			}
			d.fault("start", west)
			c.any().expect(topic, texts...)
		})
	}
}

func TestUnderReplicatedUntilTheHolesAreFilled(t *testing.T) {
	t.Parallel()
	d, c := upThree(t)
	const size = 1000
	topic, absent := c.topicOn(c[0], "public/default/holes"), c[2]
	texts := numbered("message", 200, size)
	c[0].subscribe(topic).Close()
	c[0].publish(topic, texts[:100]...)
	c[0].awaitLedgers(topic, "on all three, with two to confirm", func(l ledgerInfo) bool {
		return sameSet("", l.Members, c.names()) == nil && l.WriteQuorum == 3 && l.AckQuorum == 2 && !l.UnderReplicated
	})

	d.fault("kill", absent.Name)
	c[0].publish(topic, texts[100:]...)
	for _, l := range c[1].ledgers(topic) {
		check(t, equal(fmt.Sprintf("underReplicated of %+v", l), l.UnderReplicated, true))
	}
	eventually(t, func() error {
		return contains("status", c[1].command("status", "").stdout, "is on a node that is down")
	})

	d.fault("start", absent.Name)
	c[1].awaitAllCopies()
	eventually(t, func() error { return contains("status", c[1].command("status", "").stdout, "All is well") })
	if written := absent.metric("geminga_volume_written_bytes_total"); written < 100*size {
		t.Errorf("every ledger counts as whole, but %s has written only %v bytes since it came back", absent.Name, written)
	}
	c.any().expect(topic, texts...)
	c[0].command("drain "+absent.Name, "").fails(1, "only 2 other bookies")
}

// fill writes to a topic of each node, which puts ledgers on all of them, and returns the check that nothing is lost.
func (c cluster) fill(prefix string) (expectAll func(through node)) {
	var topics []string
	texts := numbered(prefix, 50, 1000)
	for _, n := range c {
		topic := c.topicOn(n, prefix+"-"+n.Name)
		n.subscribe(topic).Close()
		n.publish(topic, texts...)
		topics = append(topics, topic)
	}
	return func(through node) {
		for _, topic := range topics {
			through.expect(topic, texts...)
		}
	}
}

func (n node) awaitLedgersOff(gone node) {
	n.t.Helper()
	n.awaitLedgers("", "whole without "+gone.Name, func(l ledgerInfo) bool {
		return len(l.Members) == 3 && !slices.Contains(l.Members, gone.Name) && !l.UnderReplicated
	})
}

func TestLedgersOfANodeThatIsGoneAreCopied(t *testing.T) {
	t.Parallel()
	d := upWith(t, []string{"GEMINGA_STORAGE_REPAIR_DELAY=1s"}, "--regions", west, "--nodes", "4")
	c := d.cluster(west)
	expectAll := c.fill("public/default/kept")

	d.fault("kill", c[3].Name)
	c[0].awaitLedgersOff(c[3])
	_, err := c[0].request(http.MethodDelete, "/geminga/v1/nodes/"+c[3].Name)
	check(t, err)
	d.fault("kill", c[0].Name)
	expectAll(c[1:3].any())
}

func TestDrain(t *testing.T) {
	t.Parallel()
	d := up(t, "--regions", west, "--nodes", "4")
	c := d.cluster(west)
	c[0].deduplicate("public/default", true)
	leaver := c[3]
	expectAll := c.fill("public/default/kept")
	s := c.any().startStream(c.topicOn(leaver, "public/default/busy"))
	c[0].command("drain mars", "").fails(1, `has no node "mars"`)

	if printed := c[0].command("drain "+leaver.Name, "").succeeds(); !strings.HasSuffix(printed, leaver.Name+" is drained: no ledger names it.\n") {
		t.Errorf("it printed %q", printed)
	}
	s.advance()
	info := c[1].nodesByName()[leaver.Name]
	check(t, cmp.Or(equal("ledgers", info.Ledgers, 0), equal("draining", info.Draining, true)))
	c[0].awaitLedgersOff(leaver)

	d.fault("stop", leaver.Name)
	d.fault("wipe", leaver.Name)
	s.advance()
	s.finish().expectExact(c[:3].any())
	expectAll(c[:3].any())

	d.fault("start", leaver.Name)
	c[0].command("drain --undo "+leaver.Name, "").succeeds()
	tries := 0
	within(t, patience, pollSlow, func() error {
		tries++
		c.any().publish(fmt.Sprint("public/default/later-", tries), "a")
		return equal("it has ledgers again", c[0].nodesByName()[leaver.Name].Ledgers > 0, true)
	})
}
