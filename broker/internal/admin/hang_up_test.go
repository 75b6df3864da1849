package admin_test

import (
	"fmt"
	"net"
	"strings"
	"testing"

	"github.com/geminga-mq/geminga/cluster/regiontest"
)

// hangUpOn sends a whole request, and closes the connection without waiting for the answer.
func (r *region) hangUpOn(request string) {
	r.t.Helper()
	conn, err := net.Dial("tcp", strings.TrimPrefix(r.self.HTTP, "http://"))
	must(r.t, err)
	_, err = fmt.Fprintf(conn, "%s HTTP/1.1\r\nHost: geminga\r\nContent-Length: 0\r\n\r\n", request)
	must(r.t, err, conn.Close())
}

func TestAChangeRunsToItsEndAfterItsCallerHangsUp(t *testing.T) {
	const wide = "/admin/v2/persistent/acme/shop/wide"
	r := start(t, "a")
	r.expect("PUT "+wide+"/partitions", "40", 204, "")
	answers := func(request, want string) func() bool {
		return func() bool {
			_, answer := r.call(request, "")
			return strings.Contains(answer, want)
		}
	}

	r.hangUpOn("PUT " + wide + "/subscription/audit")
	for partition := range 40 {
		regiontest.Eventually(t, "each partition has the subscription", answers(fmt.Sprint("GET ", wide, "-partition-", partition, "/subscriptions"), "audit"))
	}
	r.hangUpOn("DELETE " + wide + "/subscription/audit")
	regiontest.Eventually(t, "none has it", answers("GET "+wide+"/subscriptions", "[]"))
	r.hangUpOn("DELETE /admin/v2/namespaces/acme/shop?force=true")
	regiontest.Eventually(t, "the namespace is gone", answers("GET /admin/v2/namespaces/acme", "[]"))
	regiontest.Eventually(t, "its ledgers are gone", answers("GET /geminga/v1/ledgers", "[]"))
}
