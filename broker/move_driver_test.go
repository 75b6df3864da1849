package broker_test

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/geminga-mq/geminga/broker"
	"github.com/geminga-mq/geminga/broker/adminapi"
	"github.com/geminga-mq/geminga/broker/internal/stats"
	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/cluster/regiontest"
	"github.com/geminga-mq/geminga/policy"
)

// startWithShortTimeouts starts the regions a, b and c, whose brokers count the given time as a second of waiting for a move.
func startWithShortTimeouts(t *testing.T, second time.Duration) (a, b, c policyBroker) {
	t.Parallel()
	regions := []string{"a", "b", "c"}
	seed := policy.Seed{Tenants: []policy.Tenant{{Name: "public"}}, Namespaces: []policy.Namespace{{Name: public, Replication: regions}}}
	var options []broker.Options
	for _, name := range regions {
		o := policyBrokerOptions(t, name, name+"-1", cluster.Metadata{})
		o.SetMoveSecond(second)
		options = append(options, o)
		seed.Regions = append(seed.Regions, policy.Region{Name: name, Pulsar: o.Node.Self().Pulsar, Geo: []string{o.Links.ListenAddress()}})
	}
	var all []policyBroker
	for _, o := range options {
		check(t, o.Catalog.Seed(t.Context(), seed))
		all = append(all, servePolicyBroker(t, o))
	}
	for _, g := range all {
		regiontest.Eventually(t, "the links are up", func() bool { return len(slices.DeleteFunc(slices.Clone(regions), g.options.Links.Up)) <= 1 })
	}
	return all[0], all[1], all[2]
}

// stopRegion stops a region, as the others see it.
func (g policyBroker) stopRegion() {
	g.server.Close(context.Background())
	g.options.Links.Close()
}

// awaitMove waits until the report of the latest move has some words.
func (g policyBroker) awaitMove(words string) {
	g.t.Helper()
	var last string
	defer func() { g.t.Log("the last move:", last) }()
	regiontest.Eventually(g.t, "the move is "+words, func() bool {
		last = fmt.Sprint(g.options.Catalog.Failovers.Get(public).LastMove)
		return strings.Contains(last, words)
	})
}

// beginStuck begins a move from a to b that cannot end until b makes room, as a caller that has gone leaves it.
// It returns a check that the producer, which the move has closed, is served again.
func beginStuck(a, b, asked policyBroker) (producerGoesOn func()) {
	b.refuseCopies("t")
	a, log := a.withClientLog()
	producer := a.promptProducer("t")
	a.sendAll(producer, []string{"before"})
	a.awaitRefusalBy("b", "t")
	check(a.t, asked.options.Catalog.Failovers.BeginMove(a.t.Context(), public, policy.Move{From: "a", To: "b"}, policy.MoveCause{By: "ann", SkipChecks: true}))
	a.await("the producer has been closed", "t", func(s stats.Topic) bool { return len(s.Publishers) == 0 })
	b.awaitMove("handing over")
	return func() {
		log.await(logsReturn)
		check(a.t, a.outcome(a.sendLater(producer, "after")))
	}
}

func (g policyBroker) recordedMoves() (moves []string) {
	var changes []struct{ ChangedBy, Region, Policy, Value string }
	check(g.t, json.Unmarshal(g.http(http.MethodGet, "/geminga/v1/changes"), &changes))
	for _, c := range changes {
		if c.Policy == "failover" {
			moves = append(moves, fmt.Sprint(c.ChangedBy, " in ", c.Region, ": ", c.Value))
		}
	}
	return moves
}

func TestAMoveOutlivesTheRegionThatWasAsked(t *testing.T) {
	a, b, c := startWithShortTimeouts(t, 250*time.Millisecond)
	producerGoesOn := beginStuck(a, b, c)
	a.awaitProblem("the clients of namespace public/default wait", true)
	c.stopRegion()
	b.acceptCopies("t")
	producerGoesOn()
	b.await("the producer is in b", "t", func(s stats.Topic) bool { return len(s.Publishers) > 0 })
	a.awaitProblem("the clients of namespace public/default wait", false)
	a.awaitProblem(`"namespace":"public/default","home":"b"`, true)

	regiontest.Eventually(t, "both stages are recorded", func() bool { return len(a.recordedMoves()) == 2 })
	same(t, a.recordedMoves(), []string{
		`ann in c: {"from":"a","to":"b","stage":"handing over","cause":"planned"}`,
		`ann in c: {"from":"a","to":"b","stage":"done","cause":"planned"}`,
	})
	const series = `geminga_failover_last_move_timestamp_seconds{cause="planned",cluster="a",from="a",namespace="public/default",stage="done",to="b"}`
	if metrics := string(a.http(http.MethodGet, "/metrics")); !strings.Contains(metrics, series) {
		t.Errorf("the metrics lack %s", series)
	}
	if conflicts := must(a.options.Catalog.Conflicts.List(t.Context())); len(conflicts) > 0 {
		t.Errorf("two regions that took the same steps have left the conflicts %v", conflicts)
	}
}

func TestAMoveIsCalledOffWhenItsTargetIsLost(t *testing.T) {
	a, b, c := startWithShortTimeouts(t, 100*time.Millisecond)
	producerGoesOn := beginStuck(a, b, c)
	b.stopRegion()
	producerGoesOn()
	c.awaitMove("called off (automatic: the hand-over was held up: region b")
	// The command that is still running learns of it, and does not begin again.
	if p := c.step(adminapi.MoveRequest{From: "a", To: "b", Follow: true}); p.Stage != adminapi.Refused || !strings.Contains(p.Detail, "stay in a") {
		t.Errorf("the caller is told %+v", p)
	}
}

func TestAMoveIsForcedWhenItsSourceIsLost(t *testing.T) {
	a, b, c := startWithShortTimeouts(t, 100*time.Millisecond)
	beginStuck(a, b, c)
	a.stopRegion()
	c.awaitMove("done (automatic: a was lost during a planned move)")
	want := fmt.Sprintf(`{"serviceUrl":%q}`, b.options.Node.Self().Pulsar)
	if got := string(c.http(http.MethodGet, "/geminga/v1/failover/public/default/serviceUrl?region=a")); got != want {
		t.Errorf("the clients of a are sent to %s, want %s", got, want)
	}
}

// Forced, the move would take the clients from a healthy source once the target was back.
func TestATargetThatReachesNoRegionDoesNotForceAMove(t *testing.T) {
	a, b, c := startWithShortTimeouts(t, 30*time.Millisecond)
	beginStuck(a, b, c)
	c.stopRegion()
	regiontest.Eventually(t, "b has lost c", func() bool { return !b.options.Links.Up("c") })
	a.stopRegion()
	b.awaitMove("(automatic")
	if last := b.options.Catalog.Failovers.Get(public).LastMove; last.Stage != policy.Cancelled {
		t.Errorf("the move is %v", last)
	}
}

// The source reports a refusal until it has tried again. One passes after each start of a region, too.
func TestARefusalThatHasPassedFailsNoCheck(t *testing.T) {
	a, b, c := startWithShortTimeouts(t, 5*time.Second)
	b.refuseCopies("t")
	a.sendAll(a.promptProducer("t"), []string{"before"})
	a.awaitRefusalBy("b", "t")
	b.acceptCopies("t")
	if p := c.step(adminapi.MoveRequest{From: "a", To: "b", DryRun: true}); p.Stage != adminapi.Ready {
		t.Errorf("the caller is told %+v", p)
	}
}

func TestAMoveThatIsStuckIsCalledOff(t *testing.T) {
	a, b, c := startWithShortTimeouts(t, 20*time.Millisecond)
	producerGoesOn := beginStuck(a, b, c)
	a.awaitMove("called off (automatic: the hand-over was held up: persistent://public/default/t is not copied")
	producerGoesOn()
}

func TestAMoveThatIsCatchingUpBeginsByItself(t *testing.T) {
	a, b, c := startWithShortTimeouts(t, 100*time.Millisecond)
	a.sendAll(a.promptProducer("t"), []string{"before"})
	check(t, c.options.Catalog.Failovers.RequestMove(t.Context(), public, policy.Move{From: "a", To: "b"}, policy.MoveCause{By: "ann"}))
	b.awaitMove("done (planned by ann)")
	b.await("the producer is in b", "t", func(s stats.Topic) bool { return len(s.Publishers) == 1 })
}

func TestATopicStaysTerminatedForTheClientsThatMove(t *testing.T) {
	a, b, c := startWithShortTimeouts(t, 100*time.Millisecond)
	terminated := func(g policyBroker, want bool) {
		t.Helper()
		regiontest.Eventually(t, fmt.Sprintf("it is %t that the topic is terminated", want), func() bool {
			reason := g.rawProducerRefusal("t")
			return want && strings.Contains(reason, "has been terminated") || !want && reason == ""
		})
	}
	producer := a.promptProducer("t")
	a.sendAll(producer, []string{"last"})
	producer.Close()
	a.http(http.MethodPost, topics+"t/terminate")
	c.move(adminapi.MoveRequest{From: "a", To: "b"})
	if err := b.producerRefusal("t"); !strings.Contains(fmt.Sprint(err), "has been terminated") {
		t.Errorf("after the move, a producer gets %v", err)
	}
	terminated(c, false)
	c.move(adminapi.MoveRequest{From: "a", To: "b", Undo: true})
	terminated(b, false)

	regiontest.Eventually(t, "a has told c", func() bool {
		return slices.ContainsFunc(must(c.options.Node.Store().List(t.Context(), "logs/")), func(r cluster.Record) bool {
			return strings.Contains(string(r.Value), "terminatedIn/a")
		})
	})
	a.stopRegion()
	c.move(adminapi.MoveRequest{From: "a", To: "c", Force: true})
	terminated(c, true)
}
