package main

import (
	"context"
	"fmt"
	"strings"
	"sync"
	"time"

	"github.com/coder/websocket"
	"github.com/coder/websocket/wsjson"

	"github.com/geminga-mq/geminga/testbed/internal/load"
)

// socketWindow is how many messages a socket sends ahead of its receipts.
const socketWindow = 20

// withSockets has as many producers as consumers, which share a subscription.
func (g *growing) withSockets(ctx context.Context, count int) error {
	const topic = "sockets"
	ctx, closeSockets := context.WithCancel(ctx)
	var readers sync.WaitGroup
	defer readers.Wait()
	defer closeSockets()
	// dial calls read for as long as the socket is open.
	dial := func(role, rest string, read func(*websocket.Conn) error) (*websocket.Conn, error) {
		url := strings.Replace(g.first().adminURL, "http", "ws", 1) + "/ws/v2/" + role + "/persistent/" + g.namespace + "/" + topic + rest
		conn, _, err := websocket.Dial(ctx, url, &websocket.DialOptions{HTTPClient: loopback}) //nolint:bodyclose // the connection has it
		if err == nil {
			readers.Go(func() {
				defer func() { _ = conn.CloseNow() }()
				var err error
				for err == nil {
					err = read(conn)
				}
				g.meter.Fail(err)
			})
		}
		return conn, err
	}
	senders := make([]load.Sender, count)
	err := load.Each(count, func(i int) error {
		_, err := dial("consumer", "/"+load.Subscription+"?subscriptionType=Shared", func(conn *websocket.Conn) error {
			var message struct {
				MessageID string `json:"messageId"`
			}
			if err := wsjson.Read(ctx, conn, &message); err != nil {
				return err
			}
			g.meter.Receive(nil)
			return wsjson.Write(ctx, conn, message)
		})
		if err != nil {
			return err
		}
		sender := &socketSender{pending: make(chan func(error), socketWindow)}
		senders[i] = sender
		sender.conn, err = dial("producer", "", func(conn *websocket.Conn) error { return sender.readReceipt(ctx, conn) })
		return err
	})
	if err != nil {
		return err
	}
	published, err := g.steady(ctx, func(d time.Duration) error {
		if err := g.publishFromEach(ctx, senders, load.Plan{Size: messageSize, Duration: d, Lead: tailLead}); err != nil {
			return err
		}
		return g.awaitConsumed(ctx, topic)
	})
	if err != nil {
		return err
	}
	return g.checkStored(ctx, []string{topic}, published)
}

// socketSender is a producer's socket, whose receipts come in order.
type socketSender struct {
	conn    *websocket.Conn
	pending chan func(error)
}

func (s *socketSender) Send(ctx context.Context, payload []byte, done func(error)) error {
	select {
	case s.pending <- done:
		return wsjson.Write(ctx, s.conn, map[string][]byte{"payload": payload})
	case <-time.After(patience):
		return fmt.Errorf("a socket has had no receipt for %v", patience)
	}
}

func (s *socketSender) readReceipt(ctx context.Context, conn *websocket.Conn) error {
	var receipt struct{ Result, ErrorMsg string }
	if err := wsjson.Read(ctx, conn, &receipt); err != nil {
		return err
	} else if receipt.Result != "ok" {
		return fmt.Errorf("%s: %s", receipt.Result, receipt.ErrorMsg)
	}
	(<-s.pending)(nil)
	return nil
}

func (*socketSender) Flush(context.Context) error { return nil }
func (*socketSender) Close()                      {}
