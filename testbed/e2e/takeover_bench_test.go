package e2e

import (
	"slices"
	"testing"
	"time"
)

// Each iteration is one fault in a new region of three nodes, with the stock client at its default back-off:
//
//	go test -run '^$' -bench . -benchtime 10x ./testbed/e2e

func BenchmarkPauseAfterKill(b *testing.B) { benchmarkPause(b, "kill") }
func BenchmarkPauseAfterStop(b *testing.B) { benchmarkPause(b, "stop") }

// benchmarkPause reports the longest time between two receipts of a producer whose owner goes down.
func benchmarkPause(b *testing.B, verb string) {
	eachFault(b, func(d *deployment, c cluster, victim node) time.Duration {
		s := c.any().startStream(c.topicOn(victim, "public/default/pause"))
		s.longestPause.Store(0)
		d.fault(verb, victim.Name)
		s.advance()
		s.finish().producer.Close()
		return time.Duration(s.longestPause.Load())
	})
}

// BenchmarkThousandTopicsAfterKill reports the time from a kill until each topic has a receipt again.
//
// The Go client takes its addresses in turn across all its lookups, and doubles a lookup's wait each
// time that it draws the dead one. Among hundreds, one draws it six or eight times running. So
// "all" measures mostly that, and "live", as behind a load balancer, measures the region.
func BenchmarkThousandTopicsAfterKill(b *testing.B) {
	for _, addresses := range []string{"live", "all"} {
		b.Run("addresses="+addresses, func(b *testing.B) {
			eachFault(b, func(d *deployment, c cluster, victim node) time.Duration {
				// With so many bundles, each node has about a third of the topics.
				check(b, victim.admin().Namespaces().CreateNsWithNumBundles("public/crowd", 12))
				if addresses == "live" {
					c = c.without(victim.Name)
				}
				topics := c.any().manyProducers("public/crowd/topic-", 1000)
				topics.write(b, "before")
				began := time.Now()
				d.fault("kill", victim.Name)
				topics.write(b, "after")
				took := time.Since(began)
				for _, producer := range topics {
					producer.Close()
				}
				return took
			})
		})
	}
}

// eachFault takes the nodes in turn, so that the victim sometimes leads the metadata store and sometimes not.
func eachFault(b *testing.B, measure func(d *deployment, c cluster, victim node) time.Duration) {
	var times []time.Duration
	for b.Loop() {
		d, c := upThree(b)
		times = append(times, measure(d, c, c[len(times)%len(c)]))
		check(b, d.Stop(patience))
	}
	slices.Sort(times)
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(times[len(times)/2].Seconds(), "median-s")
	b.ReportMetric(times[len(times)-1].Seconds(), "worst-s")
}
