package cluster

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/geminga-mq/geminga/cluster/internal/etcd"
)

const listMembersInterval = time.Second

// MetadataMembers names the nodes that keep the region's metadata. Both lists are empty with an external etcd.
type MetadataMembers struct {
	Voters []string
	// Awaited are configured or admitted as members, and have no vote yet. The region cannot rely on them.
	Awaited []string
}

// MetadataMembers is at most a second old, while the store answers.
func (n *Node) MetadataMembers() MetadataMembers {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.metadataMembers
}

// followMetadataMembers goes by the store's own list, since a region may grow under a running node.
// dialled says that the client is of members in other nodes.
func (n *Node) followMetadataMembers(ctx context.Context, client *clientv3.Client, configured map[string]string, dialled bool) {
	n.metadataMembers.Voters = slices.Sorted(maps.Keys(configured))
	refresh := func(ctx context.Context) {
		ctx, cancel := context.WithTimeout(ctx, listMembersInterval)
		defer cancel()
		listed, err := etcd.ListMembers(ctx, client)
		if err != nil {
			return // whoever needs the store reports that
		}
		if dialled {
			etcd.AddEndpoints(client, listed)
		}
		members := compareMembers(listed, configured)
		n.mu.Lock()
		defer n.mu.Unlock()
		n.metadataMembers = members
	}
	if !dialled {
		refresh(ctx)
	}
	n.tasks.Every(listMembersInterval, refresh)
}

func compareMembers(listed []etcd.ListedMember, configured map[string]string) (members MetadataMembers) {
	nameAt, awaited := map[string]string{}, map[string]bool{}
	for name, address := range configured {
		nameAt[address], awaited[name] = name, true
	}
	for _, member := range listed {
		name := cmp.Or(member.Name, nameAt[member.Address], member.Address)
		if member.Learner {
			awaited[name] = true
		} else {
			delete(awaited, name)
			members.Voters = append(members.Voters, name)
		}
	}
	slices.Sort(members.Voters)
	members.Awaited = slices.Sorted(maps.Keys(awaited))
	return members
}
