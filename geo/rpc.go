package geo

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"
	"time"
)

// Questions and answers on top of datagrams, for an admin's work. Either may be lost, so a question is
// repeated until it is answered, and may be acted on more than once.
const (
	rpcRequestService  = "question"
	rpcResponseService = "reply"

	minResendDelay, maxResendDelay = 200 * time.Millisecond, time.Second
	rpcTimeout                     = 30 * time.Second
	maxConcurrentRPCs              = 64
)

// ErrNoAnswer reports a question that may or may not have been acted on.
var ErrNoAnswer = errors.New("no answer")

type rpcMessage struct {
	ID      uint64          `json:"id"`
	Subject string          `json:"subject,omitempty"`
	Body    json.RawMessage `json:"body,omitempty"`
	Error   string          `json:"error,omitempty"`
}

type rpcHandler func(ctx context.Context, question json.RawMessage) (any, error)

type rpcKey struct {
	region string
	id     uint64
}

// rpcEndpoint are the questions that a node has open, and those that it is answering.
type rpcEndpoint struct {
	links *Links

	mu       sync.Mutex
	handlers map[string]rpcHandler
	pending  map[rpcKey]chan rpcMessage
	serving  map[rpcKey]bool
}

func startRPC(l *Links) *rpcEndpoint {
	c := &rpcEndpoint{links: l, handlers: map[string]rpcHandler{}, pending: map[rpcKey]chan rpcMessage{}, serving: map[rpcKey]bool{}}
	l.Handle(rpcRequestService, c.receiveRequest)
	l.Handle(rpcResponseService, c.receiveResponse)
	return c
}

// HandleRPC has this node answer the questions on a subject, until stop. They and their answers travel as
// JSON. The function must be safe to repeat, and stop does not wait for it.
func HandleRPC[Q, A any](l *Links, subject string, answer func(context.Context, Q) (A, error)) (stop func()) {
	c := l.rpc
	c.mu.Lock()
	defer c.mu.Unlock()
	c.handlers[subject] = func(ctx context.Context, body json.RawMessage) (any, error) {
		var question Q
		if err := json.Unmarshal(body, &question); err != nil {
			return nil, fmt.Errorf("the question cannot be read: %w", err)
		}
		return answer(ctx, question)
	}
	return func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		delete(c.handlers, subject)
	}
}

// Call puts a question to a node of any region, and waits for the answer until ctx ends, the link is
// down, or half a minute has passed. An error of the node's keeps only its text.
func Call[A any](ctx context.Context, l *Links, to Address, subject string, question any) (answer A, err error) {
	body, err := json.Marshal(question)
	if err != nil {
		return answer, err
	}
	reply, err := l.rpc.call(ctx, to, rpcMessage{ID: rand.Uint64(), Subject: subject, Body: body})
	switch {
	case err != nil:
		return answer, err
	case reply.Error != "":
		return answer, errors.New(reply.Error)
	}
	err = json.Unmarshal(reply.Body, &answer)
	return answer, err
}

func (c *rpcEndpoint) call(ctx context.Context, to Address, question rpcMessage) (rpcMessage, error) {
	ctx, cancel := context.WithTimeout(ctx, rpcTimeout)
	defer cancel()
	key, replied := rpcKey{to.Region, question.ID}, make(chan rpcMessage, 1)
	c.mu.Lock()
	c.pending[key] = replied
	c.mu.Unlock()
	defer func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		delete(c.pending, key)
	}()
	for pause := minResendDelay; ; pause = min(2*pause, maxResendDelay) {
		if !c.send(to, rpcRequestService, question) && !c.links.Up(to.Region) {
			return rpcMessage{}, fmt.Errorf("%w from region %s: the link to it is down", ErrNoAnswer, to.Region)
		}
		select {
		case reply := <-replied:
			return reply, nil
		case <-ctx.Done():
			return rpcMessage{}, fmt.Errorf("%w from region %s in time", ErrNoAnswer, to.Region)
		case <-time.After(pause):
		}
	}
}

func (c *rpcEndpoint) send(to Address, service string, u rpcMessage) bool {
	payload, err := json.Marshal(u)
	return err == nil && c.links.Send(to, service, payload)
}

func (c *rpcEndpoint) receiveRequest(from Address, payload []byte) {
	var question rpcMessage
	if json.Unmarshal(payload, &question) != nil {
		return
	}
	key := rpcKey{from.Region, question.ID}
	c.mu.Lock()
	defer c.mu.Unlock()
	answer := c.handlers[question.Subject]
	// A node that is starting has no answerer yet. The asker tries again in each of these cases.
	if answer == nil || c.serving[key] || len(c.serving) >= maxConcurrentRPCs {
		return
	}
	c.serving[key] = true
	c.links.group.Go(func(ctx context.Context) {
		ctx, cancel := context.WithTimeout(ctx, rpcTimeout)
		defer cancel()
		reply := rpcMessage{ID: question.ID}
		result, err := answer(ctx, question.Body)
		if err == nil {
			reply.Body, err = json.Marshal(result)
		}
		if err != nil {
			reply.Error = err.Error()
		}
		c.send(from, rpcResponseService, reply)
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
	c.mu.Lock()
	defer c.mu.Unlock()
	select {
	case c.pending[rpcKey{from.Region, reply.ID}] <- reply:
	default: // nobody waits for it any more
	}
}
