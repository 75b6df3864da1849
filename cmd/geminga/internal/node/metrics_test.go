package node

import (
	"fmt"
	"log/slog"
	"maps"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/prometheus/client_golang/prometheus"
	"go.yaml.in/yaml/v3"

	"github.com/geminga-mq/geminga/internal/config"
	"github.com/geminga-mq/geminga/internal/manualtest"
)

//go:generate go test -run TestMetrics -update

type described struct {
	help   string
	labels []string
}

// A Desc shows its parts only as text.
var descText = regexp.MustCompile(`fqName: "(\w+)", help: ("(?:[^"\\]|\\.)*"), .*constLabels: \{(.*)\}, variableLabels: \{([^}]*)\}`)

// describeMetrics starts a node, and returns every metric that it can have, by name.
func describeMetrics(t *testing.T) map[string]described {
	base := config.Standalone()
	base.DataDir, base.Listen.Pulsar, base.Listen.HTTP = t.TempDir(), "127.0.0.1:0", "127.0.0.1:0"
	cfg, err := config.Load(base, config.Sources{})
	if err != nil {
		t.Fatal(err)
	}
	n, err := Start(t.Context(), cfg, slog.New(slog.DiscardHandler))
	if err != nil {
		t.Fatal(err)
	}
	defer n.Close()
	descs := make(chan *prometheus.Desc, 10_000)
	n.metrics.Describe(descs)
	close(descs)
	metrics := map[string]described{}
	for desc := range descs {
		parts := descText.FindStringSubmatch(desc.String())
		if parts == nil {
			t.Fatalf("cannot read %v", desc)
		}
		if isOurs(parts[1]) && parts[3] != `cluster="standalone"` {
			t.Errorf("%s lacks the label cluster", parts[1])
		}
		help, _ := strconv.Unquote(parts[2]) // the pattern has matched a quoted text
		metrics[parts[1]] = described{help, strings.FieldsFunc(parts[4], func(r rune) bool { return r == ',' })}
	}
	return metrics
}

func isOurs(name string) bool {
	return strings.HasPrefix(name, "pulsar_") || strings.HasPrefix(name, "geminga_")
}

func TestMetrics(t *testing.T) {
	metrics := describeMetrics(t)
	t.Run("are listed in the manual", func(t *testing.T) {
		manualtest.Keep(t, "../../../../docs/monitoring.md", "go generate ./cmd/geminga/internal/node", tables(metrics))
	})
	for _, file := range []string{"prometheus-alerts.yaml", "grafana-dashboard.json"} {
		t.Run("include those in "+file, func(t *testing.T) {
			found := queries(readYAML[any](t, "../../../../configs/"+file))
			if len(found) == 0 {
				t.Fatal("it has no queries")
			}
			for _, query := range found {
				for _, name := range metricsIn(query) {
					base := histogramPart.ReplaceAllString(name, "$1")
					if _, exists := metrics[base]; !exists && name != "up" {
						t.Errorf("there is no metric %s, in %s", name, query)
					}
				}
			}
		})
	}
}

func TestEveryAlertSaysWhatToDo(t *testing.T) {
	type rule struct {
		Alert               string
		Labels, Annotations map[string]string
	}
	for _, group := range readYAML[struct{ Groups []struct{ Rules []rule } }](t, "../../../../configs/prometheus-alerts.yaml").Groups {
		for _, r := range group.Rules {
			if r.Labels["severity"] == "" || r.Annotations["summary"] == "" || r.Annotations["action"] == "" {
				t.Errorf("%s needs a severity, a summary and an action", r.Alert)
			}
		}
	}
}

// tables has a table for each set of the labels that say what a series is about.
func tables(metrics map[string]described) string {
	var sections []string
	listed := map[string]bool{}
	for _, section := range slices.Backward([]struct {
		title  string
		labels []string
	}{
		{"Nodes, storage and links", nil},
		{"Topics", []string{"namespace", "topic"}},
		{"Subscriptions", []string{"namespace", "topic", "subscription"}},
		{"Replication", []string{"namespace", "topic", "remote_cluster"}},
	}) {
		text := "### " + section.title + "\n\n"
		if section.labels != nil {
			text += "With the labels `" + strings.Join(section.labels, "`, `") + "`.\n\n"
		}
		text += "| Metric | Meaning |\n|---|---|\n"
		for _, name := range slices.Sorted(maps.Keys(metrics)) {
			more := slices.DeleteFunc(slices.Clone(metrics[name].labels), func(label string) bool { return slices.Contains(section.labels, label) })
			if isOurs(name) && !listed[name] && len(more)+len(section.labels) == len(metrics[name].labels) {
				listed[name] = true
				text += fmt.Sprintf("| `%s` | %s |\n", strings.TrimSuffix(name+"{"+strings.Join(more, ",")+"}", "{}"), metrics[name].help)
			}
		}
		sections = slices.Insert(sections, 0, text)
	}
	return strings.Join(sections, "\n")
}

// readYAML reads JSON too.
func readYAML[T any](t *testing.T, path string) (value T) {
	text, err := os.ReadFile(path)
	if err == nil {
		err = yaml.Unmarshal(text, &value)
	}
	if err != nil {
		t.Fatal(err)
	}
	return value
}

var labelValues = regexp.MustCompile(`^label_values\((.*), \w+\)$`)

// queries returns those of rules, of panels and of a dashboard's variables.
func queries(document any) (found []string) {
	switch document := document.(type) {
	case []any:
		for _, item := range document {
			found = append(found, queries(item)...)
		}
	case map[string]any:
		for key, value := range document {
			if text, ok := value.(string); key == "expr" || ok && labelValues.MatchString(text) {
				found = append(found, labelValues.ReplaceAllString(text, "$1"))
			}
			found = append(found, queries(value)...)
		}
	}
	return found
}

var (
	histogramPart = regexp.MustCompile(`^(.*_seconds)_(?:bucket|sum|count)$`)
	// notMetrics are selectors, ranges, aggregations with their labels, operators that are words, and functions.
	notMetrics = regexp.MustCompile(`\{[^}]*\}|\[[^\]]*\]|(?:\w+ by|\bon|\bgroup_left) \([^)]*\)|\b(?:and|or|unless)\b|\w+\(`)
	identifier = regexp.MustCompile(`\b[a-zA-Z_]\w*`)
)

func metricsIn(query string) []string {
	return identifier.FindAllString(notMetrics.ReplaceAllString(query, " "), -1)
}

func TestMetricsAreFoundInAQuery(t *testing.T) {
	got := metricsIn(`max by (a, b) (rate(one{c="d"}[5m]) and two == 0) * on (e) group_left (f) three > 0.8`)
	if !slices.Equal(got, []string{"one", "two", "three"}) {
		t.Errorf("got %q", got)
	}
}

func TestTheHeapGrowsAsTheManualSays(t *testing.T) {
	const mib = 1 << 20
	for live := int64(0); live <= 4096*mib; live += mib {
		few, many := heapGrowth(live, manyTopics-1), heapGrowth(live, manyTopics)
		if half := live > 64*mib; half && few != 50 || !half && few != 100 {
			t.Fatalf("with few topics, a heap of %d MiB grows by %d%%", live/mib, few)
		}
		garbage := live * int64(many) / 100
		if many < few || garbage > max(live/2, 128*mib) || garbage < min(live, 85*mib) {
			t.Fatalf("with many topics, a heap of %d MiB grows by %d%%, and with few by %d%%", live/mib, many, few)
		}
	}
}
