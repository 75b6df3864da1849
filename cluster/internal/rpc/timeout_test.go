package rpc

import (
	"strings"
	"testing"
	"time"
)

// age makes the calls under way look older.
func age(c *Client, by time.Duration) {
	c.mu.Lock()
	defer c.mu.Unlock()
	l := c.connections["peer"]
	for id, waiting := range l.calls {
		waiting.sent = waiting.sent.Add(-by)
		l.calls[id] = waiting
	}
}

func TestASlowCallFailsAlone(t *testing.T) {
	server, client := connect(t)
	replies := make(chan Reply, 2)
	server.Handle("slow", func(_ []byte, reply Reply) { replies <- reply })
	server.Handle("quick", func(_ []byte, reply Reply) { reply(nil) })

	read := start(client, "slow")
	lateReply := <-replies
	if err := <-start(client, "quick"); err != nil {
		t.Fatal(err)
	}
	age(client, 2*callTimeout)
	add := start(client, "slow")
	if err := <-read; err == nil || !strings.Contains(err.Error(), "no answer within") {
		t.Fatalf("the slow call: %v", err)
	}
	lateReply(nil)
	(<-replies)(nil)
	if err := <-add; err != nil {
		t.Fatalf("the call beside it: %v", err)
	}
}

func TestANodeThatAnswersNothingIsHungUpOn(t *testing.T) {
	var cause error
	start := time.Now()
	l := &connection{out: newOutbox(), disconnect: func(err error) { cause = err }, calls: map[uint64]call{}, lastAnswer: start.Add(-time.Hour), limit: testLimit}
	if err := l.put("slow", nil, 0, func([]byte, error) {}); err != nil {
		t.Fatal(err)
	}
	l.expire(start.Add(callTimeout * 3 / 4))
	if cause != nil || len(l.calls) != 2 {
		t.Fatalf("before its time is up there are %d calls, want a probe beside the first: %v", len(l.calls), cause)
	}
	l.expire(start.Add(2 * callTimeout))
	if cause == nil {
		t.Fatal("the line is kept")
	}
}
