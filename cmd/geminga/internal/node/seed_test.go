package node

import (
	"reflect"
	"testing"

	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/internal/config"
	"github.com/geminga-mq/geminga/policy"
)

func TestARegionsURLsAreSeededByKind(t *testing.T) {
	cfg := config.Config{Region: "own", Regions: []config.Region{
		{Name: "plain", Pulsar: "pulsar://p:1", HTTP: "http://p:2"},
		{Name: "secured", Pulsar: "pulsar+ssl://s:1", HTTP: "https://s:2"},
	}}
	cfg.Listen.Geo = "o:0"
	got := seed(cfg, cluster.Member{PulsarTLS: "pulsar+ssl://o:1", HTTP: "http://o:2", HTTPS: "https://o:3"}).Regions
	want := []policy.Region{
		{Name: "plain", Pulsar: "pulsar://p:1", HTTP: "http://p:2"},
		{Name: "secured", PulsarTLS: "pulsar+ssl://s:1", HTTPS: "https://s:2"},
		{Name: "own", PulsarTLS: "pulsar+ssl://o:1", HTTP: "http://o:2", HTTPS: "https://o:3"},
	}
	if !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v, want %+v", got, want)
	}
}
