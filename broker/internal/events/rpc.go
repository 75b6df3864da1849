package events

import (
	"context"
	"time"

	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/stored"
)

const (
	method = "events"
	// The port between nodes takes a node for down if it leaves any call unanswered for 10 s.
	answerTimeout   = 8 * time.Second
	longPollTimeout = 4 * time.Second
)

var callFormat = stored.Format{Name: "call about topic policies", Version: 1}

// rpcRequest is what one node asks of another. One field after Namespace is set.
type rpcRequest struct {
	Namespace names.Namespace
	// These are for the node that has the policy log.
	Write *writeRequest  `json:",omitempty"`
	Read  string         `json:",omitempty"` // a topic
	Since *stateRevision `json:",omitempty"`
	Poll  *stateRevision `json:",omitempty"` // Since, as a long poll
	Past  *historyQuery  `json:",omitempty"`
	// CatchUp is for a node that follows it.
	CatchUp bool `json:",omitempty"`
}

// ask makes a call to a namespace's policy log, wherever that is.
func (s *Service) ask(ctx context.Context, c rpcRequest) (update, error) {
	policyLog, owner, err := s.host.PolicyLog(ctx, c.Namespace)
	switch {
	case err != nil:
		return update{}, err
	case policyLog != nil:
		return s.answerFrom(ctx, policyLog, c)
	}
	return s.send(ctx, owner, c)
}

func (s *Service) send(ctx context.Context, node string, c rpcRequest) (n update, err error) {
	reply, err := s.node.Call(ctx, node, method, callFormat.Marshal(c))
	if err == nil {
		err = callFormat.Unmarshal(reply, &n)
	}
	return n, err
}

func (s *Service) handle(data []byte, reply func(error, ...[]byte)) {
	var c rpcRequest
	if err := callFormat.Unmarshal(data, &c); err != nil {
		reply(err)
		return
	}
	started := s.tasks.Go(func(ctx context.Context) {
		ctx, cancel := context.WithTimeout(ctx, answerTimeout)
		defer cancel()
		n, err := s.answer(ctx, c)
		reply(err, callFormat.Marshal(n))
	})
	if !started {
		reply(errClosed)
	}
}

func (s *Service) answer(ctx context.Context, c rpcRequest) (update, error) {
	if c.CatchUp {
		return update{}, s.CatchUp(ctx, c.Namespace)
	}
	policyLog, _, err := s.host.PolicyLog(ctx, c.Namespace)
	switch {
	case err != nil:
		return update{}, err
	case policyLog == nil:
		return update{}, errClosed // passing the call on could loop
	}
	return s.answerFrom(ctx, policyLog, c)
}

func (s *Service) answerFrom(ctx context.Context, pl *PolicyLog, c rpcRequest) (update, error) {
	if err := s.checkMemory(c.Write); err != nil {
		return update{}, err
	}
	switch {
	case c.Write != nil:
		return update{}, pl.write(ctx, *c.Write)
	case c.Past != nil:
		past, err := pl.readChangeHistory(ctx, *c.Past)
		return update{Past: past}, err
	case c.Since != nil:
		return pl.updatesSince(ctx, *c.Since, 0)
	case c.Poll != nil:
		if err := s.pruneUnderPressure(ctx, pl); err != nil {
			return update{}, err
		}
		return pl.updatesSince(ctx, *c.Poll, longPollTimeout)
	}
	return update{Topics: map[string]topicSets{c.Read: pl.setsOf(c.Read)}}, nil
}
