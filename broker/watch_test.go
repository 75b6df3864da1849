package broker_test

import (
	"strings"
	"testing"

	"github.com/geminga-mq/geminga/internal/wire/pb"
)

func TestWatchersAndPatterns(t *testing.T) {
	r := startRegion(t)
	const full = "persistent://public/default/"
	for _, name := range []string{"a1", "b1"} {
		r.answer(204, "PUT", topics+name, "")
	}
	c := r.raw()
	list := func(pattern, hash string) *pb.ListTopicsReply {
		var reply pb.ListTopicsReply
		c.send(pb.Kind_GET_TOPICS_OF_NAMESPACE, &pb.ListTopics{Request: one, Namespace: new("public/default"), Pattern: &pattern, Hash: &hash})
		c.expect(pb.Kind_GET_TOPICS_OF_NAMESPACE_RESPONSE, &reply)
		return &reply
	}
	watch := func(id uint64, pattern string) {
		c.send(pb.Kind_WATCH_TOPIC_LIST, &pb.Watch{Request: one, Watcher: &id, Namespace: new("public/default"), Pattern: &pattern})
	}
	filtered := list(`\Q`+full+`\Ea\d`, "")
	same(t, filtered.Topics, []string{full + "a1"})
	if again := list(full+"a.", filtered.GetHash()); !filtered.GetFiltered() || again.GetChanged() || len(again.Topics) > 0 {
		t.Errorf("got %v and then %v", filtered, again)
	}
	for _, foreign := range []string{full + "(?!b).*", full + "a*+", full + strings.Repeat("a", 2000), full + strings.Repeat("a{1000}", 9)} {
		if reply := list(foreign, ""); reply.GetFiltered() || len(reply.Topics) != 2 {
			t.Errorf("%.50s: got %v", foreign, reply)
		}
		watch(1, foreign)
		c.expectTurnedAway(pb.Code_NOT_ALLOWED)
	}
	c.send(pb.Kind_GET_TOPICS_OF_NAMESPACE, &pb.ListTopics{Request: one, Namespace: new("public/default"), Pattern: new(full + "a)|(b")})
	c.expectTurnedAway(pb.Code_NOT_ALLOWED)

	var started pb.WatchStarted
	watch(1, full+`a\d`)
	c.expect(pb.Kind_WATCH_TOPIC_LIST_SUCCESS, &started)
	same(t, started.Topics, []string{full + "a1"})
	for _, step := range []struct {
		method, path, body string
		added, deleted     []string
	}{
		{"PUT", topics + "a22", "", nil, nil},
		{"PUT", nonPersistentTopics + "/a2", "", nil, nil},
		{"PUT", topics + "a2", "", []string{full + "a2"}, nil},
		{"PUT", topics + "a3/partitions", "1", []string{full + "a3-partition-0"}, nil},
		{"POST", topics + "a3/partitions", "2", []string{full + "a3-partition-1"}, nil},
		{"DELETE", topics + "a1", "", nil, []string{full + "a1"}},
	} {
		r.answer(204, step.method, step.path, step.body)
		if step.added != nil || step.deleted != nil {
			var update pb.WatchUpdate
			c.expect(pb.Kind_WATCH_TOPIC_UPDATE, &update)
			same(t, update.Added, step.added)
			same(t, update.Deleted, step.deleted)
			same(t, []string{update.GetHash()}, []string{list(full+`a\d`, "").GetHash()})
		}
	}

	// A closed watcher says nothing more, and frees its place.
	const most = 1000
	for id := range uint64(most) {
		watch(id+1, full+"none")
		c.expect(pb.Kind_WATCH_TOPIC_LIST_SUCCESS, nil)
	}
	watch(0, full+"a4")
	c.expectTurnedAway(pb.Code_NOT_ALLOWED)
	c.send(pb.Kind_WATCH_TOPIC_LIST_CLOSE, &pb.Watch{Request: one, Watcher: one})
	c.expect(pb.Kind_SUCCESS, nil)
	watch(0, full+"a4")
	c.expect(pb.Kind_WATCH_TOPIC_LIST_SUCCESS, nil)
	var update pb.WatchUpdate
	r.answer(204, "PUT", topics+"a4", "")
	c.expect(pb.Kind_WATCH_TOPIC_UPDATE, &update)
	same(t, []uint64{update.GetWatcher()}, []uint64{0})
}
