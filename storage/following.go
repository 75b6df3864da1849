package storage

import (
	"context"
	"strings"

	"github.com/geminga-mq/geminga/cluster"
)

// FollowLogs tells seen of the region's logs that start with a prefix, returns, and then
// tells it of each that is made, changed or deleted, from one goroutine until stop.
func (s *Service) FollowLogs(ctx context.Context, prefix string, seen func(name string, exists bool)) (stop func(), err error) {
	return s.node.Store().Watch(ctx, headPrefix+prefix, func(record cluster.Record) {
		seen(strings.TrimPrefix(record.Key, headPrefix), record.Value != nil)
	})
}
