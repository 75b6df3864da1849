package review

import (
	"encoding/json"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/geminga-mq/geminga/testbed/internal/judge"
)

func saved(t *testing.T, text string) (page, data string) {
	t.Helper()
	report := Report{Seed: 7, Drills: []Result{
		{
			Name: text, About: text, Verdict: Failed, Reason: text, Kept: text, Repeat: text, Faults: 2,
			Figures: judge.Figures{Receipted: 9, Lost: new(1), Regions: []judge.Timeline{{Region: text, Throughput: []int{0, 8}, Lag: []int{0, 0}}}},
			Checks:  []judge.Check{{Name: text, Problems: 1, Examples: []string{text}}},
			Events:  []Event{{Step: text, Remark: text, Fault: true, Impaired: true}, {At: 0.5, Until: 9, Step: "heal"}},
		},
		{Name: "power", Verdict: NotRun, Reason: "it needs root"},
	}}
	dir := t.TempDir()
	if err := report.Save(dir); err != nil {
		t.Fatal(err)
	}
	html, _ := os.ReadFile(filepath.Join(dir, "report.html"))
	raw, _ := os.ReadFile(filepath.Join(dir, "report.json"))
	return string(html), string(raw)
}

func TestThePageStandsAloneAndKeepsTextAsText(t *testing.T) {
	page, _ := saved(t, `"></title><script>x</script>`)
	for _, unwanted := range []string{"<script", "src=", "http:", "https:", "NaN", "ZgotmplZ"} {
		if strings.Contains(page, unwanted) {
			t.Errorf("the page has %s", unwanted)
		}
	}
	for _, wanted := range []string{"&lt;script&gt;x", "<polyline", "0 passed, 1 failed, 1 not run", "it needs root"} {
		if !strings.Contains(page, wanted) {
			t.Errorf("the page lacks %s", wanted)
		}
	}
}

func TestTheJSONHasTheFieldsThatScriptsRead(t *testing.T) {
	_, data := saved(t, "trial")
	var report map[string]any
	if err := json.Unmarshal([]byte(data), &report); err != nil || report["seed"] != 7.0 {
		t.Fatalf("%s: %v", data, err)
	}
	for i, fields := range []map[string]any{
		{"name": "trial", "verdict": "failed", "faults": 2.0, "receipted": 9.0, "lost": 1.0},
		{"name": "power", "verdict": "not run", "faults": 0.0, "receipted": 0.0, "lost": nil},
	} {
		for key, want := range fields {
			if got := report["drills"].([]any)[i].(map[string]any)[key]; got != want {
				t.Errorf("drill %d has %s %v, not %v", i, key, got, want)
			}
		}
	}
}

func TestWhatHadNoDataIsShownAsUnknown(t *testing.T) {
	result := Result{
		Name: "trial", Verdict: Failed,
		Figures: judge.Figures{Receipted: 9, Regions: []judge.Timeline{{Throughput: []int{0}, Lag: []int{0}}}},
		Checks:  []judge.Check{{Name: "nothing is stored twice", Unknown: "it could not be read back"}},
	}
	report := Report{Drills: []Result{result}}
	var text strings.Builder
	report.Explain(&text)
	if err := page.Execute(&text, &report); err != nil {
		t.Fatal(err)
	}
	if got := text.String(); strings.Count(got, "Unknown: nothing is stored twice") != 2 || strings.Contains(got, "✓") || strings.Contains(got, "Does not hold") {
		t.Errorf("the report is %s", got)
	}
	if lost := result.Cells()[slices.Index(Columns, "Lost")]; lost != "?" {
		t.Errorf("lost is %s", lost)
	}
}
