package broker

import (
	"context"
	"slices"
	"time"

	"github.com/geminga-mq/geminga/broker/internal/topic"
)

// CheckPoliciesAt lets a test see what the policies will do at a later time, without waiting for it.
func (s *Server) CheckPoliciesAt(ctx context.Context, at time.Time) { s.topics.CheckPolicies(ctx, at) }

// Serves reports whether a topic of this local name is loaded on this node.
func (s *Server) Serves(local string) bool {
	return slices.ContainsFunc(s.topics.Loaded(), func(t *topic.Topic) bool { return t.Name().Local == local })
}

// SetPolicyInterval has the policies that depend on time checked more or less often than each second.
func (o *Options) SetPolicyInterval(interval time.Duration) { o.policyInterval = interval }

// SetMoveSecond shortens the brokers' patience with a move.
func (o *Options) SetMoveSecond(second time.Duration) { o.moveSecond = second }
