package forwarder

import (
	"testing"

	"github.com/geminga-mq/geminga/geo"
	"github.com/geminga-mq/geminga/internal/fuzztest"
	"github.com/geminga-mq/geminga/internal/stored"
	"github.com/geminga-mq/geminga/internal/wire"
)

// No datagram opens the window beyond what was sent, or is queued without being counted.
func FuzzDatagram(f *testing.F) {
	message := wire.FromParts([]byte("\x0a\x01p\x10\x01\x18\x01"), []byte("payload"))
	f.Add(append(stored.AppendBytes(forwardDatagram(forwardedMessage), "non-persistent://a/b/c"), message...))
	f.Add(append(forwardDatagram(forwardedMessage), 99, 'x'))
	f.Add(stored.AppendInt(forwardDatagram(forwardProbe), 7))
	f.Add(stored.AppendInt(forwardDatagram(forwardEcho), 1<<62))
	f.Add(stored.AppendInt(forwardDatagram(forwardEcho), -1))
	f.Fuzz(func(t *testing.T, datagram []byte) {
		w := &forwardFlow{sent: 100, echoed: 10}
		fw := &Forwarder{links: new(geo.Links), inbound: make(chan inboundMessage, maxInbound), flows: map[string]*forwardFlow{"eu": w}}
		fw.receive(geo.Address{Region: "eu"}, datagram)
		if w.echoed < 10 || w.echoed > w.sent {
			t.Fatalf("the flow is %+v", w)
		}
		if len(fw.inbound) == 0 {
			return
		}
		a := <-fw.inbound
		// Its header is a version, a kind and a length of up to 10 bytes.
		if header := int64(len(datagram)) - fw.inboundBytes.Load(); header < 3 || header > 12 {
			t.Fatalf("a datagram of %d bytes counts for %d", len(datagram), fw.inboundBytes.Load())
		}
		fuzztest.CheckAllocations(t, len(datagram), func() {
			if copied, err := wire.AppendReplicated(nil, a.message, a.from); err == nil {
				_, _ = wire.ScanMetadata(copied) // it may be refused
			}
		})
	})
}
