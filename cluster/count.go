package cluster

import (
	"context"

	clientv3 "go.etcd.io/etcd/client/v3"
)

// Count returns how many records the region has, as the nearest member knows. It needs no majority.
func (s *Store) Count(ctx context.Context) (int64, error) {
	found, err := s.client.Get(ctx, s.root, clientv3.WithPrefix(), clientv3.WithCountOnly(), clientv3.WithSerializable())
	if err != nil {
		return 0, err
	}
	return found.Count, nil
}
