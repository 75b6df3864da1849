package topic

import (
	"slices"
	"testing"
	"time"

	"github.com/geminga-mq/geminga/broker/internal/dispatch"
)

func TestReplicationListBecomesReplicateTo(t *testing.T) {
	for _, c := range []struct {
		list, want []string
		local      bool
	}{
		{},
		{list: []string{"home"}, local: true},
		{list: []string{"__local__"}, local: true},
		{list: []string{"eu", "__local__"}, local: true},
		{list: []string{"eu"}, want: []string{"eu"}},
		{list: []string{"home", "eu"}, want: []string{"home", "eu"}},
	} {
		if got, local := replicateTo(c.list, "home"); local != c.local || !slices.Equal(got, c.want) {
			t.Errorf("%v: got %v and local %t", c.list, got, local)
		}
	}
}

func TestFrequentLooksDoNotShortenAPeersRate(t *testing.T) {
	at := func(second int64) peerSample {
		return peerSample{at: time.Unix(second, 0), in: dispatch.Reading{Messages: second}}
	}
	s := peerSamples{at(0), at(0)}
	for second := range int64(60) {
		if span := second - s.advance(at(second)).in.Messages; span < min(second, 10) || span >= 20 {
			t.Fatalf("at second %d the rate covers %d seconds", second, span)
		}
	}
}
