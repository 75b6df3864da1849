package main

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"strings"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"
	"github.com/apache/pulsar-client-go/pulsar/log"

	"github.com/geminga-mq/geminga/testbed/internal/load"
)

// messagesPerBatch nearly fill the client's batch of 128 KiB.
const messagesPerBatch = 120

// pulsarAPI drives Geminga and Apache Pulsar alike: the stock Go client, and the admin API.
type pulsarAPI struct {
	namespace string
	authority string // the file of the certificate to trust, if clients use TLS
	regions   []pulsarRegion
}

type pulsarRegion struct {
	brokerURL, adminURL string
	client              pulsar.Client
}

func (p *pulsarAPI) connect() (err error) {
	for i := range p.regions {
		r := &p.regions[i]
		r.client, err = pulsar.NewClient(pulsar.ClientOptions{
			URL: r.brokerURL, TLSTrustCertsFilePath: p.authority, OperationTimeout: patience, Logger: log.DefaultNopLogger(),
		})
		if err != nil {
			return err
		}
	}
	return nil
}

func (p *pulsarAPI) disconnect() {
	for i, r := range p.regions {
		if r.client != nil {
			r.client.Close()
			p.regions[i].client = nil
		}
	}
}

func (p *pulsarAPI) first() pulsarRegion { return p.regions[0] }
func (p *pulsarAPI) last() pulsarRegion  { return p.regions[len(p.regions)-1] }

func (p *pulsarAPI) route(r pulsarRegion, topic string) string {
	return r.adminURL + "/admin/v2/persistent/" + p.namespace + "/" + topic
}

func (p *pulsarAPI) fullNames(topics ...string) (names []string) {
	for _, topic := range topics {
		names = append(names, "persistent://"+p.namespace+"/"+topic)
	}
	return names
}

func (p *pulsarAPI) create(ctx context.Context, topics []string) error {
	return load.Each(len(topics), func(i int) error {
		return call(ctx, http.MethodPut, p.route(p.last(), topics[i])+"/subscription/"+load.Subscription, nil)
	})
}

func (p *pulsarAPI) remove(ctx context.Context, topics []string) error {
	return load.Each(len(topics), func(i int) error {
		return call(ctx, http.MethodDelete, p.route(p.first(), topics[i])+"?force=true", nil)
	})
}

func (p *pulsarAPI) sender(_ context.Context, topics []string, s sending) (load.Sender, error) {
	m := s.mode
	how := load.Producing{OneAtATime: m == single, Window: s.window, Timeout: patience}
	switch {
	case m == prompt:
		how.BatchDelay = time.Millisecond
	case m == batched && len(topics) > 1:
		// The client runs a timer for each topic. At its default, a thousand of them would take most of a core.
		how.BatchDelay = 100 * time.Millisecond
	case m == inRuns:
		how.BatchDelay, how.Run = 100*time.Millisecond, messagesPerBatch
	case m == batched:
		how.BatchDelay = 10 * time.Millisecond
	}
	return load.Produce(p.first().client, p.fullNames(topics...), how)
}

func (p *pulsarAPI) consume(_ context.Context, topics []string, receive func([]byte), fail func(error)) (func(), error) {
	return load.Consume(p.last().client, p.fullNames(topics...), messageSize, receive, fail)
}

type topicStats struct {
	MsgInCounter  int64
	Subscriptions map[string]struct{ MsgBacklog int64 }
}

func (p *pulsarAPI) stats(ctx context.Context, r pulsarRegion, topic string) (stats topicStats, err error) {
	err = call(ctx, http.MethodGet, p.route(r, topic)+"/stats?getPreciseBacklog=true", &stats)
	return stats, err
}

func (p *pulsarAPI) stored(ctx context.Context, topic string) (int64, error) {
	stats, err := p.stats(ctx, p.first(), topic)
	return stats.MsgInCounter, err
}

func (p *pulsarAPI) arrived(ctx context.Context, topic string) (int64, error) {
	stats, err := p.stats(ctx, p.last(), topic)
	return stats.MsgInCounter, err
}

func (p *pulsarAPI) unacked(ctx context.Context, topic string) (int64, error) {
	stats, err := p.stats(ctx, p.last(), topic)
	subscription, found := stats.Subscriptions[load.Subscription]
	if err == nil && !found {
		return 0, fmt.Errorf("%s has lost its subscription", topic)
	}
	return subscription.MsgBacklog, err
}

// loopback ignores proxy variables.
var loopback = &http.Client{Timeout: patience, Transport: &http.Transport{MaxIdleConnsPerHost: 64, IdleConnTimeout: time.Second}}

// call decodes the answer as JSON into result, unless that is nil or a *[]byte.
func call(ctx context.Context, method, url string, result any) error {
	return callWith(ctx, method, url, "", result)
}

func callWith(ctx context.Context, method, url, content string, result any) error {
	request, err := http.NewRequestWithContext(ctx, method, url, strings.NewReader(content))
	if err != nil {
		return err
	}
	request.Header.Set("Content-Type", "application/json")
	response, err := loopback.Do(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	raw, wantsRaw := result.(*[]byte)
	switch {
	case err != nil:
		return err
	case response.StatusCode >= http.StatusMultipleChoices:
		return fmt.Errorf("%s %s: %s: %.300s", method, url, response.Status, body)
	case wantsRaw:
		*raw = body
	case result != nil:
		return json.Unmarshal(body, result)
	}
	return nil
}
