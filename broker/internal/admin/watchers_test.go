package admin_test

import (
	"fmt"
	"slices"
	"testing"

	"github.com/geminga-mq/geminga/internal/wire/pb"
)

func TestWatcherHearsOfEveryNodesTopicsWhileItMay(t *testing.T) {
	t.Parallel()
	g := startGuarded(t, 2, 0)
	watch := func(who string) *line {
		l := g.signIn(who)
		l.send(pb.Kind_WATCH_TOPIC_LIST, &pb.Watch{Namespace: new("acme/shop"), Pattern: new("persistent://acme/shop/w.*")})
		l.expect("WATCH_TOPIC_LIST_SUCCESS")
		return l
	}
	hear := func(l *line, count int) {
		t.Helper()
		var added []string
		for len(added) < count {
			var update pb.WatchUpdate
			must(t, sure(l.frames.Next()).Decode(&update))
			added = append(added, update.Added...)
		}
		slices.Sort(added)
		if len(slices.Compact(added)) != count {
			t.Fatalf("got %v, want %d topics", added, count)
		}
	}
	user, admin := watch("user"), watch("acme-admin")
	g.via = g.nodes[1]
	for i := range 8 {
		g.do("root", fmt.Sprint("PUT ", guardedTopics, "w", i), "")
	}
	hear(user, 8)
	hear(admin, 8)

	g.via = g.nodes[0]
	g.do("root", "DELETE "+guardedNamespace+"/permissions/user", "")
	// By the second update, the other watcher has long had its turn at the first.
	for _, name := range []string{"withheld", "withheld-too"} {
		g.do("root", "PUT "+guardedTopics+name, "")
		hear(admin, 1)
	}
	user.send(pb.Kind_PING, nil)
	user.expect("PONG")
}
