package geo

import (
	"sync/atomic"
	"testing"
	"time"

	"github.com/geminga-mq/geminga/cluster/regiontest"
	"github.com/geminga-mq/geminga/policy"
)

func TestVotesPassBulkDataThatIsOnItsWay(t *testing.T) {
	t.Parallel()
	a, b := startRegion(t, "a"), startRegion(t, "b")
	toB, _ := join(t, a, b)
	var votes atomic.Int32
	b.Handle(LeaseService, func(Address, []byte) { votes.Add(1) })
	regiontest.Eventually(t, "the side link is up", func() bool { return a.link("b").leaseSession("") != a.link("b").session.Load() })

	toB.pace.Store(int64(20 * time.Millisecond))
	payload := noise(1, 32<<20) // most of a minute
	a.Send(b.Self(), "test", payload)
	regiontest.Eventually(t, "votes arrive", func() bool { return a.Send(b.Self(), LeaseService, nil) && votes.Load() > 10 })
	if len(b.received) > 0 {
		t.Error("the votes came after the data")
	}
	toB.pace.Store(0)
	if got := b.next(t).payload; len(got) != len(payload) {
		t.Errorf("%d bytes of the data came", len(got))
	}
}

func TestVotesPassTheServerThatALinkIsStuckOn(t *testing.T) {
	t.Parallel()
	b := startTrio(t, "b")
	var wan []*proxy
	var addresses []string
	for i, address := range b.addresses() {
		wan = append(wan, startProxy(t, address))
		addresses = append(addresses, wan[i].address)
	}
	a := startRegion(t, "a")
	must(t, a.catalog.Regions.Create(t.Context(), policy.Region{Name: "b", Geo: addresses}))
	stalled := a.contactIn(t, b)
	other := b.nodes[(stalled+1)%3]
	regiontest.Eventually(t, "a side link leads straight to another node", func() bool {
		s := a.link("b").leaseSession(other.Self().Node)
		return s != nil && s.contact().node == other.Self().Node
	})
	var came atomic.Bool
	other.Handle(LeaseService, func(Address, []byte) { came.Store(true) })
	wan[stalled].cut.Store(true)
	a.Send(other.Self(), LeaseService, nil)
	regiontest.Eventually(t, "the one vote arrives", came.Load)
}
