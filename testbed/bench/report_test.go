package main

import (
	"encoding/xml"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

func rounds(name, system string, m mode, figure string, values ...float64) (results []result) {
	for i, value := range values {
		measured := figures{rate: 1}
		measured[figure] = value
		results = append(results, result{Case: name, System: system, Mode: m, Round: i + 1, Figures: measured})
	}
	return results
}

func TestTargetsUseMediansAndThePeersBestMode(t *testing.T) {
	r := report{Results: slices.Concat(
		rounds("publish", ours, batched, rate, 900, 100, 290),
		rounds("publish", jetStream, async, rate, 200),
		rounds("publish", jetStream, fastBatch, rate, 280),
		rounds("publish", jetStreamSynced, async, rate, 5),
		rounds("publish", jetStreamSynced, atomicBatch, rate, 90, 110),
		rounds("latency", ours, single, p50, 0.5),
		rounds("latency", jetStreamSynced, single, p50, 0.4),
		rounds("remote", ours, prompt, p99, 47),
		[]result{{Case: "publish", System: kafkaFlushed, Mode: batched, Error: "it did not start"}},
	)}
	want := `| Work | Geminga | Beside | Its figure | Ratio | Target | Result |
|---|---|---|---|---|---|---|
| Batched publish, 1 copy | 290 msg/s | JetStream, default (async) | 200 msg/s | 1.45× | ≥ 1.4× | met |
| Batched publish, 1 copy | 290 msg/s | JetStream, synced (atomic) | 100 msg/s | 2.90× | ≥ 3× | **missed** |
| One at a time, 1 copy, p50 | 0.50 ms | JetStream, synced | 0.40 ms | 1.25× | ≤ 1× | **missed** |
| Cross-region delivery at 10,000 msg/s, p99 | 47.0 ms | The one-way delay | 40.0 ms | +7.0 ms | ≤ +15 ms | met |
`
	if got := r.targetTable(); got != want {
		t.Errorf("got\n%s", got)
	}
	for _, row := range []string{"| Geminga | 3 | 290 (100-900) |", "| Kafka, flush per write | 0, and 1 failed |"} {
		if !strings.Contains(r.markdown(), row) {
			t.Errorf("%s is not in\n%s", row, r.markdown())
		}
	}
	if err := xml.Unmarshal([]byte(r.chart()), new(struct{})); err != nil || !strings.Contains(r.chart(), "JetStream, default (fast)") {
		t.Errorf("%v in\n%s", err, r.chart())
	}
}

func TestMergingPoolsRoundsOfOneBuild(t *testing.T) {
	saved := func(machine, build string, results ...[]result) string {
		dir, r := t.TempDir(), report{Machine: machine, Builds: map[string]string{ours: build, jetStream: "2"}, Results: slices.Concat(results...)}
		if err := r.save(dir); err != nil {
			t.Fatal(err)
		}
		return filepath.Join(dir, "results.json")
	}
	first := saved("m", "old", rounds("publish", ours, batched, rate, 100), rounds("publish", jetStream, async, rate, 100))
	second := saved("m", "new", rounds("publish", ours, batched, rate, 400), rounds("publish", jetStream, async, rate, 300))
	out := t.TempDir()
	if _, err := mergeFiles(out, []string{first, second}); err != nil {
		t.Fatal(err)
	}
	text, err := os.ReadFile(filepath.Join(out, "results.md"))
	if err != nil || !strings.Contains(string(text), "| 400 msg/s | JetStream, default (async) | 200 msg/s |") {
		t.Errorf("%v in\n%s", err, text)
	}
	if _, err := mergeFiles(out, []string{first, saved("another", "old", rounds("tail", ours, batched, rate, 1))}); err == nil {
		t.Error("results of two machines were merged")
	}
}

func TestEveryTargetIsMeasuredByDefault(t *testing.T) {
	measured := map[[2]string]int{}
	for _, s := range schedule(allCases(), allSystems(), 3) {
		for _, c := range s.cases {
			if !c.extra {
				measured[[2]string{c.name, s.system.name}]++
			}
		}
	}
	for _, target := range allTargets() {
		if measured[[2]string{target.name, ours}] != 3 || measured[[2]string{target.name, target.systems[0]}] != 3 {
			t.Errorf("%s beside %s does not get three rounds", target.name, target.systems[0])
		}
	}
}
