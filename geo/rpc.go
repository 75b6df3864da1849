package geo

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"
	"time"

	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/tasks"
)

// Remote calls on top of datagrams, for admin operations. A request or its response may be lost, so a request is sent
// again until it is answered, and may be carried out more than once.
const (
	rpcRequestService  = "question"
	rpcResponseService = "reply"

	minResendDelay, maxResendDelay = 400 * time.Millisecond, time.Second
	rpcTimeout                     = 30 * time.Second
	maxConcurrentRPCs              = 64
)

// ErrNoAnswer reports a call that may or may not have been carried out.
var ErrNoAnswer = errors.New("no answer")

type rpcMessage struct {
	ID      uint64          `json:"id"`
	Subject string          `json:"subject,omitempty"`
	Body    json.RawMessage `json:"body,omitempty"`
	Error   string          `json:"error,omitempty"`
	Code    errcode.Code    `json:"code,omitempty"`
}

type rpcHandler func(ctx context.Context, question json.RawMessage) (any, error)

type rpcKey struct {
	region string
	id     uint64
}

type rpcEndpoint struct {
	links *Links

	handlers sync.Map // of rpcHandler, by subject
	pending  sync.Map // of chan rpcMessage, by rpcKey

	mu      sync.Mutex
	serving map[rpcKey]bool
}

func startRPC(l *Links) *rpcEndpoint {
	c := &rpcEndpoint{links: l, serving: map[rpcKey]bool{}}
	l.Handle(rpcRequestService, c.receiveRequest)
	l.Handle(rpcResponseService, c.receiveResponse)
	return c
}

// HandleRPC has this node serve the calls on a subject, until stop. Requests and responses travel as JSON. The handler
// must be safe to repeat, and stop does not wait for it.
func HandleRPC[Q, A any](l *Links, subject string, answer func(context.Context, Q) (A, error)) (stop func()) {
	l.rpc.handlers.Store(subject, rpcHandler(func(ctx context.Context, body json.RawMessage) (any, error) {
		var request Q
		if err := json.Unmarshal(body, &request); err != nil {
			return nil, fmt.Errorf("the question cannot be read: %w", err)
		}
		return answer(ctx, request)
	}))
	return func() { l.rpc.handlers.Delete(subject) }
}

// Call sends a request to a node of any region, and waits for the response until ctx ends, the link is down, or half a
// minute has passed. An error from that node keeps only its text and its code.
func Call[A any](ctx context.Context, l *Links, to Address, subject string, request any) (answer A, err error) {
	body, err := json.Marshal(request)
	if err != nil {
		return answer, err
	}
	ctx, cancel := context.WithTimeout(ctx, rpcTimeout)
	defer cancel()
	message := rpcMessage{ID: rand.Uint64(), Subject: subject, Body: body}
	key, replied := rpcKey{to.Region, message.ID}, make(chan rpcMessage, 1)
	l.rpc.pending.Store(key, replied)
	defer l.rpc.pending.Delete(key)
	flow, pauses := new(Flow), tasks.Backoff{Min: minResendDelay, Max: maxResendDelay}
	for {
		// The link may be holding the request for a node that has died, so a small one is repeated anyway.
		sent := (flow.Pending() == 0 || len(body) < minPacketSize) && l.rpc.send(flow, to, rpcRequestService, message)
		if !sent && !l.Up(to.Region) {
			return answer, fmt.Errorf("%w from region %s: the link to it is down", ErrNoAnswer, to.Region)
		}
		select {
		case reply := <-replied:
			if reply.Error != "" {
				return answer, reply.Code.Errorf("%s", reply.Error)
			}
			err = json.Unmarshal(reply.Body, &answer)
			return answer, err
		case <-ctx.Done():
			return answer, fmt.Errorf("%w from region %s in time", ErrNoAnswer, to.Region)
		case <-time.After(pauses.Next()):
		}
	}
}

func (c *rpcEndpoint) send(flow *Flow, to Address, service string, u rpcMessage) bool {
	payload, err := json.Marshal(u)
	return err == nil && c.links.SendOn(flow, to, service, payload)
}

func (c *rpcEndpoint) receiveRequest(from Address, payload []byte) {
	var request rpcMessage
	if json.Unmarshal(payload, &request) != nil {
		return
	}
	key := rpcKey{from.Region, request.ID}
	c.mu.Lock()
	defer c.mu.Unlock()
	answer, found := c.handlers.Load(request.Subject)
	// A node that is starting has no handler yet. The caller tries again in each of these cases.
	if !found || c.serving[key] || len(c.serving) >= maxConcurrentRPCs {
		return
	}
	c.serving[key] = true
	c.links.group.Go(func(ctx context.Context) {
		ctx, cancel := context.WithTimeout(ctx, rpcTimeout)
		defer cancel()
		reply := rpcMessage{ID: request.ID}
		result, err := answer.(rpcHandler)(ctx, request.Body)
		if err == nil {
			reply.Body, err = json.Marshal(result)
		}
		if err != nil {
			reply.Error, reply.Code = err.Error(), errcode.Of(err)
		}
		// The caller goes on asking while a large reply crosses a slow link, and must not be sent another.
		flow := new(Flow)
		c.send(flow, from, rpcResponseService, reply)
		waits := 0
		for len(reply.Body) >= minPacketSize && flow.Pending() > 0 && tasks.Sleep(ctx, minResendDelay) {
			waits++
		}
		if waits > 1 {
			tasks.Sleep(ctx, 2*maxResendDelay) // for what it asked before it had read the reply
		}
		c.mu.Lock()
		defer c.mu.Unlock()
		delete(c.serving, key)
	})
}

func (c *rpcEndpoint) receiveResponse(from Address, payload []byte) {
	var reply rpcMessage
	if json.Unmarshal(payload, &reply) != nil {
		return
	}
	if replied, waits := c.pending.LoadAndDelete(rpcKey{from.Region, reply.ID}); waits {
		replied.(chan rpcMessage) <- reply
	}
}
