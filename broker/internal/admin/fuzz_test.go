package admin

import (
	"encoding/json"
	"net/http"
	"net/url"
	"testing"

	"github.com/geminga-mq/geminga/broker/internal/input"
	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/fuzztest"
)

// A body that cannot be used is the caller's fault: no refusal tells it to try again.
func FuzzBody(f *testing.F) {
	for _, spec := range namespaceSpecs {
		if spec.ObjectKey != "" && json.Valid([]byte(spec.Example)) {
			value := spec.Example
			if spec.ByRegion {
				value = `{"eu": ` + value + `}`
			}
			f.Add([]byte(`{"` + spec.ObjectKey + `": ` + value + `}`))
		}
	}
	f.Add([]byte(`{"backlog_quota_map": {"message_age": ` + quotaSpecs[0].Example + `}, "properties": {"a": "b"}, "bundles": {"numBundles": 4}, "other": {"a": []}}`))
	f.Add([]byte(`{"auth_policies": {"namespace_auth": {"role": ["produce"]}}, "subscription_auth_mode": "Prefix", "replication_clusters": ["eu"]}`))
	f.Add([]byte(`{"serviceUrl": "http://a:1,b:2", "brokerServiceUrlTls": "pulsar+ssl://[::1]:1", "geoAddresses": ["nats://a:1"]}`))
	f.Add([]byte(`{"adminRoles": ["a"], "allowedClusters": ["eu"]}`))
	f.Add([]byte(`{"ledgerId": 1, "entryId": -1, "batchIndex": -1, "excluded": true}`))
	f.Fuzz(func(t *testing.T, body []byte) {
		r := &request{body: body, query: input.NewReader(new(url.URL)), pathValues: map[string]string{"cluster": "eu", "tenant": "acme", "namespace": "shop"}}
		for kind, read := range map[string]func() error{
			"cluster":   func() error { _, err := r.region(); return err },
			"tenant":    func() error { _, err := r.tenant(); return err },
			"target":    func() error { _, err := r.target(); return err },
			"namespace": func() error { _, err := r.newNamespace(); return err },
		} {
			var err error
			if fuzztest.CheckAllocations(t, len(body), func() { err = read() }); err == nil {
				continue
			}
			if status := errcode.Of(err).HTTPStatus(); status >= http.StatusInternalServerError && status != http.StatusNotImplemented {
				t.Fatalf("as a %s it gets %d: %v", kind, status, err)
			}
		}
	})
}
