package drill

import (
	"cmp"
	"context"
	"fmt"
	"math/rand/v2"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"
	"github.com/apache/pulsar-client-go/pulsar/log"
)

// The two ways to run out of disk: another program fills it, or a backlog grows to the node's limit.

const (
	hoardTopic       = "public/default/drill-hoard"
	hoardMessageSize = 256 << 10
)

var hoardSettings = []string{"GEMINGA_STORAGE_DISK_LIMIT=64MiB"}

// refusing says which of the running nodes still takes messages.
func (in *injector) refusing(ctx context.Context, nodes []*node) error {
	for _, n := range nodes {
		if n.down || n.paused {
			continue
		}
		var metrics string
		if err := in.admin.callNode(ctx, n.HTTP, http.MethodGet, "/metrics", nil, &metrics); err != nil {
			return err
		}
		if !slices.ContainsFunc(strings.Split(metrics, "\n"), func(line string) bool {
			return strings.HasPrefix(line, "geminga_volume_writable") && strings.HasSuffix(line, " 0")
		}) {
			return fmt.Errorf("%s does not say that its disk is full", n.Name)
		}
	}
	return nil
}

func (in *injector) fill(ctx context.Context, nodes []*node) error {
	for _, n := range nodes {
		n.filled = true
		if err := n.disk.Fill(); err != nil {
			return err
		}
	}
	return in.admin.retry(ctx, func() error { return in.refusing(ctx, nodes) })
}

// hoard publishes to a subscription that nobody reads until most of the region's nodes refuse messages.
func (in *injector) hoard(ctx context.Context, region string) (remark string, err error) {
	if !slices.Contains(in.hoarded, region) {
		in.hoarded = append(in.hoarded, region)
	}
	err = in.admin.call(ctx, region, http.MethodPut, "/admin/v2/persistent/"+hoardTopic+"/subscription/idle", nil, nil)
	if err != nil && !hasStatus(err, http.StatusConflict) {
		return "", err
	}
	options := in.site.client(region)
	options.Logger = log.DefaultNopLogger()
	client, err := pulsar.NewClient(options)
	if err != nil {
		return "", err
	}
	defer client.Close()
	producer, err := client.CreateProducer(pulsar.ProducerOptions{Topic: hoardTopic, DisableBatching: true, SendTimeout: time.Second})
	if err != nil {
		return "", err
	}
	payload, stored := make([]byte, hoardMessageSize), 0
	_, _ = rand.NewChaCha8([32]byte{}).Read(payload) // it never fails
	nodes := in.site.nodesOf(region)
	err = in.admin.retry(ctx, func() (err error) {
		for range 256 {
			if _, err = producer.Send(ctx, &pulsar.ProducerMessage{Payload: payload}); err != nil {
				break
			}
			stored++
		}
		taking := slices.DeleteFunc(slices.Clone(nodes), func(n *node) bool { return in.refusing(ctx, []*node{n}) == nil })
		if 2*len(taking) < len(nodes) {
			return nil
		}
		return cmp.Or(err, fmt.Errorf("%s still takes messages", taking[0].Name))
	})
	return fmt.Sprintf("refused after %d MiB", stored*hoardMessageSize>>20), err
}

func (in *injector) release(ctx context.Context, region string) error {
	in.hoarded = slices.DeleteFunc(in.hoarded, func(hoarded string) bool { return hoarded == region })
	return in.admin.retry(ctx, func() error {
		return unless(in.admin.call(ctx, region, http.MethodDelete, "/admin/v2/persistent/"+hoardTopic+"?force=true", nil, nil), http.StatusNotFound)
	})
}
