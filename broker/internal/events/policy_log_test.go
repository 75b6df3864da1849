package events

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"log/slog"
	"reflect"
	"strings"
	"testing"

	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/cluster/regiontest"
	"github.com/geminga-mq/geminga/internal/wire"
	"github.com/geminga-mq/geminga/policy"
	"github.com/geminga-mq/geminga/storage"
)

// bench has the logs of one region, to open policy logs on.
type bench struct {
	t       *testing.T
	storage *storage.Service
	catalog *policy.Catalog
	calls   int
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func newBench(t *testing.T) *bench {
	t.Parallel()
	node, b := regiontest.Named(t, "a"), &bench{t: t}
	var err error
	b.storage, err = storage.Open(t.Context(), storage.Options{Node: node, Dir: t.TempDir()})
	check(t, err)
	t.Cleanup(func() { b.storage.Close() })
	b.catalog, err = policy.OpenCatalog(t.Context(), node.Store(), "a", nil)
	check(t, err)
	t.Cleanup(b.catalog.Close)
	return b
}

func (b *bench) log(name string) *storage.Log {
	log, err := b.storage.OpenLog(b.t.Context(), name, storage.LogOptions{Guard: cluster.Guard{Key: "unowned"}, Create: true})
	check(b.t, err)
	b.t.Cleanup(func() { log.Close(b.t.Context()) })
	return log
}

func (b *bench) open(log *storage.Log) *PolicyLog {
	pl, err := OpenPolicyLog(b.t.Context(), orders.Namespace, log, context.Cause, b.catalog, slog.New(slog.DiscardHandler))
	check(b.t, err)
	b.t.Cleanup(pl.Close)
	return pl
}

func (b *bench) set(pl *PolicyLog, topic string, global bool, value string) writeRequest {
	b.calls++
	r := writeRequest{Change: Change{Topic: pl.topic(topic), Global: global, Values: policy.Values{"x": json.RawMessage(value)}}, Call: fmt.Sprint(b.calls)}
	check(b.t, pl.write(b.t.Context(), r))
	check(b.t, pl.withLogLock(b.t.Context(), pl.syncOnce))
	return r
}

func (b *bench) entries(log *storage.Log, from int64) (all []storage.Entry) {
	for _, end := log.Bounds(); from < end; from = all[len(all)-1].Index + 1 {
		entries, err := log.Read(b.t.Context(), from, readEntries, readBytes)
		check(b.t, err)
		all = append(all, entries...)
	}
	return all
}

func (b *bench) state(pl *PolicyLog) map[string]TopicPolicies {
	n, err := pl.updatesSince(b.t.Context(), stateRevision{}, 0)
	check(b.t, err)
	state := map[string]TopicPolicies{}
	for topic, sets := range n.Topics {
		if own := sets.topicPolicies(policy.Generations{}); len(own.Local)+len(own.Global) > 0 {
			state[topic] = own
		}
	}
	return state
}

func TestAReplayStartsAtTheLastSnapshot(t *testing.T) {
	b := newBench(t)
	log := b.log("events")
	pl := b.open(log)
	b.set(pl, "early", false, "1")
	b.set(pl, "early", true, "2")
	b.set(pl, "removed", false, "3")
	b.set(pl, "removed", false, "null")
	for i := range snapshotChanges {
		b.set(pl, "busy", i%2 == 0, fmt.Sprint(i))
	}
	snapshot, err := lastSnapshot(t.Context(), log)
	if err != nil || snapshot.From != snapshotChanges {
		t.Fatalf("got %+v, %v", snapshot, err)
	}
	again := b.open(log)
	if got, want := b.state(again), b.state(pl); len(want) != 2 || !reflect.DeepEqual(got, want) {
		t.Errorf("got %s, want %s", got, want)
	}
	if again.changesSinceSnapshot != 4 || again.setsOf("removed") != nil {
		t.Errorf("the replay took in %d events, and has %v", again.changesSinceSnapshot, again.setsOf("removed"))
	}
}

func TestARegionThatJoinsLateNeedsNoOldEvent(t *testing.T) {
	b := newBench(t)
	home, away := b.log("home"), b.log("away")
	pl := b.open(home)
	b.set(pl, "both", true, "1")
	b.set(pl, "both", false, `"stays at home"`)
	b.set(pl, "private", false, `"stays at home"`)
	_, joinedAt := home.Bounds()
	pl.SetPeers([]string{"b"})
	check(t, pl.withLogLock(t.Context(), pl.syncOnce))

	// As the replicator would, had all before this been trimmed.
	late := b.open(away)
	check(t, late.append(t.Context(), storage.Entry{Kind: storage.Gap, Origin: home.Origin(), GapStart: 1, Sequence: 1}))
	for _, e := range b.entries(home, joinedAt) {
		if e.Local {
			continue
		}
		if e.Kind != storage.ControlEntry || bytes.Contains(e.Data, []byte("stays at home")) || bytes.Contains(e.Data, []byte("private")) {
			t.Errorf("this would leave the region: %q", e.Data)
		}
		check(t, late.append(t.Context(), e))
	}
	check(t, late.withLogLock(t.Context(), late.syncOnce))
	want := map[string]TopicPolicies{"both": {Local: policy.Values{}, Global: policy.Values{"x": json.RawMessage("1")}}}
	if got := b.state(late); !reflect.DeepEqual(got, want) {
		t.Errorf("got %s, want %s", got, want)
	}
}

func TestACallThatIsRepeatedMakesOneEvent(t *testing.T) {
	b := newBench(t)
	log := b.log("events")
	r := b.set(b.open(log), "orders", true, "1")
	check(t, b.open(log).write(t.Context(), r))
	if entries := b.entries(log, 0); len(entries) != 1 {
		t.Errorf("got %d entries", len(entries))
	}
}

func TestANewerEventIsRefusedByNameUnlessItIsAnotherRegions(t *testing.T) {
	b := newBench(t)
	log := b.log("events")
	pl := b.open(log)
	newer := wire.FromParts(nil, []byte(`{"version":2}`))
	check(t, pl.append(t.Context(), storage.Entry{Origin: storage.Origin{Region: "b", Incarnation: 1}, Sequence: 1, Data: newer}))
	b.set(b.open(log), "orders", false, "1")

	check(t, pl.append(t.Context(), storage.Entry{Local: true, Data: newer}))
	if _, err := OpenPolicyLog(t.Context(), orders.Namespace, log, context.Cause, b.catalog, pl.logger); err == nil || !strings.Contains(err.Error(), "topic policy event has format version 2") {
		t.Errorf("got %v", err)
	}
}
