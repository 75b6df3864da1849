package geo

import (
	"strings"
	"testing"

	"github.com/nats-io/nats.go"

	"github.com/geminga-mq/geminga/cluster/regiontest"
)

func TestALinkToANewerRegionSaysWhyItIsDown(t *testing.T) {
	t.Parallel()
	_, address := startNATS(t, minMaxPayload)
	newer, err := nats.Connect(address, nats.UserInfo("me", password))
	must(t, err)
	defer newer.Close()
	_, err = newer.Subscribe(helloSubject("b", wildcard), func(m *nats.Msg) { _ = m.Respond([]byte{envelopeVersion + 1}) })
	must(t, err)
	a := startExternal(t, "a", withPassword(address))
	regiontest.Eventually(t, "the status says why", func() bool {
		status := a.Status()
		return len(status) == 1 && !status[0].Up && strings.Contains(status[0].Problem, "link format 2, which is newer than this binary's 1")
	})
}
