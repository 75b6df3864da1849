package etcd

import (
	"context"
	"slices"

	clientv3 "go.etcd.io/etcd/client/v3"
)

// ListedMember is a member as the store lists it. One that has never started has no name.
type ListedMember struct {
	Peer
	Learner bool
}

// ListMembers needs no majority, so its answer may be a moment old.
func ListMembers(ctx context.Context, client *clientv3.Client) (members []ListedMember, err error) {
	reply, err := client.MemberList(ctx, clientv3.WithSerializable())
	if err != nil {
		return nil, err
	}
	for _, member := range reply.Members {
		members = append(members, ListedMember{Peer{Name: member.Name, Address: addressOf(member.PeerURLs[0])}, member.IsLearner})
	}
	return members, nil
}

// AddEndpoints has a client from DialMembers use voters that the region has gained since.
func AddEndpoints(client *clientv3.Client, members []ListedMember) {
	urls := client.Endpoints()
	known := len(urls)
	for _, member := range members {
		if url := "http://" + member.Address; !member.Learner && !slices.Contains(urls, url) {
			urls = append(urls, url)
		}
	}
	if len(urls) > known {
		client.SetEndpoints(urls...)
	}
}
