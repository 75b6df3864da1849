package geoaddr

import (
	"net"
	"strings"
	"testing"

	"github.com/geminga-mq/geminga/internal/fuzztest"
)

func FuzzAddress(f *testing.F) {
	for _, text := range []string{"host:1", "]:4", "[::1]:4222", "nats://user:secret@host", "tls://token@host:1/"} {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		a, ok := fuzztest.Decode(t, text, Parse)
		if !ok {
			return
		}
		if _, _, err := net.SplitHostPort(a.HostPort()); err != nil || strings.Contains(a.String(), "@") {
			t.Fatalf("it is dialled at %q (%v), and shown as %q", a.HostPort(), err, a)
		}
	})
}
