package admin

import (
	"bytes"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/http"
	"net/url"

	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/internal/auth"
)

// nodeLocalRoutes are about the node that is asked, so even one that is no broker answers them itself.
var nodeLocalRoutes = []route{
	{get, v2 + "/brokers/health", anyone, (*api).health},
	{get, v2 + "/brokers/ready", anyone, (*api).ready},
	{get, "/metrics", mayMonitor, (*api).getMetrics},
	{get, "/debug/pprof/{profile}", superuser, (*api).getProfile},
}

// relay passes the request to a broker. Any broker will do, so each attempt takes the next.
func (a *api) relay(r *request) (answer any, err error) {
	turn := rand.IntN(1 << 16)
	err = retry(r, func() error {
		brokers := a.brokers()
		if len(brokers) == 0 {
			return fmt.Errorf("node %s is no broker, and is in touch with none", a.Node.Self().Name)
		}
		turn++
		answer, err = a.relayTo(r, brokers[turn%len(brokers)])
		if errors.Is(err, errNoAnswer) && r.Method != get {
			return permanentError{err} // the broker may have applied it, and would then refuse the repeat
		}
		return err
	})
	return answer, err
}

func (a *api) relayTo(r *request, to cluster.Member) (rawResponse, error) {
	out, err := http.NewRequestWithContext(r.ctx, r.Method, nodeURL+r.URL.RequestURI(), bytes.NewReader(r.body))
	if err != nil {
		return rawResponse{}, fmt.Errorf("cannot address node %s: %w", to.Name, err)
	}
	// The broker authenticates the caller, so it is given what the caller presented and nothing else of ours.
	out.Header = r.Header.Clone()
	out.Header.Del(callerHeader)
	out.Header.Set(commonNameHeader, url.PathEscape(auth.CommonName(r.TLS)))
	out.Header.Set(schemeHeader, r.scheme())
	out.Header.Set(connectionAgeHeader, r.connectionAge().String())
	out.Host = r.Host // which the broker holds a browser's origin against
	answer, err := a.roundTrip(out, to)
	if err == nil && answer.header.Get("Location") == r.URL.RequestURI() {
		return r.reconnectResponse(), nil // the broker has closed only this node's connection
	}
	if err == nil && answer.status == http.StatusServiceUnavailable && r.Method == get {
		err = answer.asError(to)
	}
	return answer, err
}
