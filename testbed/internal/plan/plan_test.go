package plan

import (
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"
	"unicode/utf16"
)

const example = "about: A trial.\nregions: [a, b]\nnodes: 3\nrtt: 80ms\nsteps:\n  - pick owner a # a comment\n  - kill it b-2\n  - wait 2s\n"

func TestADrillReadsTheSameHoweverItWasSaved(t *testing.T) {
	want := Defaults("trial")
	want.About, want.Regions, want.Nodes, want.RTT = "A trial.", []string{"a", "b"}, 3, 80*time.Millisecond
	want.Steps = []Step{{"pick", []string{"owner", "a"}}, {"kill", []string{"it", "b-2"}}, {"wait", []string{"2s"}}}
	windows := "\uFEFF" + strings.ReplaceAll(example, "\n", "\r\n")
	var wide []byte
	for _, unit := range utf16.Encode([]rune(windows)) {
		wide = append(wide, byte(unit), byte(unit>>8))
	}
	for _, text := range []string{example, windows, "\uFEFF# first\r\n" + example, "# Z\xfcrich\n" + example, string(wide)} {
		if got, err := Parse("trial", []byte(text)); err != nil || !reflect.DeepEqual(got, want) {
			t.Errorf("%q gives %+v, %v", text, got, err)
		}
	}
}

var mistakes = map[string]string{
	"":                                      "it is empty",
	"- kill a":                              "line 1: a drill is",
	"about: x":                              "no `steps`",
	"steps: []":                             "line 1: steps must be a list",
	"steps: [heal":                          "line 1: did not find",
	"steps: [heal]\n---\nsteps: [heal]":     "more than one",
	"steps: [heal]\nstep: 1":                `line 2: there is no key "step"`,
	"steps: [heal]\nsteps: [heal]":          "line 2: steps comes twice",
	"nodes: 2":                              "two nodes",
	"nodes: many":                           "nodes must be a whole number",
	"rtt: 80":                               "with its unit",
	"regions: []":                           "line 1: there must be at least one region",
	"regions: [a, a]":                       "comes twice",
	"regions: [../a]":                       "cannot name a region",
	"remoteAcks: 3":                         "less than the number of regions",
	"steps:\n- heal\n- explode":             `line 3: there is no step "explode"`,
	"steps:\n- kill: us-west":               "line 2: a step is one line",
	"steps:\n-":                             "the step is empty",
	"steps: [kill]":                         "write `kill TARGET...`",
	"steps: [heal us-west]":                 "write `heal`",
	"steps: [kill us-west-2]":               `no region or node "us-west-2"`,
	"steps: [kill it]":                      "needs a `pick`",
	"steps: [pick best us-west]":            "write owner or any",
	"steps: [failover us-west us-west]":     "both sides",
	"steps: [failover us-west mars]":        `no region "mars"`,
	"steps: [put-back us-west]":             "needs the step `copy`",
	"steps: [grow us-west]":                 "must be 3 or more",
	"steps: [damage us-west all]":           "write copied or uncopied",
	"workloads: [seeks, sums]":              "any of [cumulative,",
	"workloads: seeks":                      "must be a list",
	"autoFailover: [us-west]":               "line 1: autoFailover must be a list",
	"autoFailover: us-west":                 "line 1: autoFailover must be a list",
	"autoFailover: [us-west, mars]":         `no region "mars"`,
	"regions: [a, b]\nautoFailover: [a, b]": "line 2: autoFailover needs 3 regions",
	"steps: [home us-west]":                 "needs the key `autoFailover`",
	"autoFailover: [us-west, ap-south]\nsteps: [failover us-west ap-south]": "cannot be used with",
	"consumers: 0":                       "consumers must be",
	"steps: [wait -1s]":                  "the wait must be",
	"steps: [policy us-west ../stats 1]": "cannot name a policy",
}

func TestMistakesAreNamed(t *testing.T) {
	for text, want := range mistakes {
		if _, err := Parse("trial", []byte(text)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q gives %v, not %q", text, err, want)
		}
	}
}

func TestEachBuiltInDrillReadsAndHasItsScript(t *testing.T) {
	paths, _ := filepath.Glob("../../drills/*.yaml")
	if len(paths) == 0 {
		t.Fatal("there are none")
	}
	for _, path := range paths {
		name := strings.TrimSuffix(filepath.Base(path), ".yaml")
		text, _ := os.ReadFile(path)
		if p, err := Parse(name, text); err != nil || p.About == "" {
			t.Errorf("%s is about %q: %v", name, p.About, err)
		}
		if script, err := os.ReadFile("../../" + name + ".sh"); !strings.Contains(string(script), " "+name+" ") {
			t.Errorf("no script runs %s: %v", name, err)
		}
	}
}

func TestChaosFollowsFromItsSeed(t *testing.T) {
	for _, shape := range []string{"nodes: 1", "nodes: 3", "regions: [a]", "regions: [a]\nnodes: 5"} {
		p, err := Parse("trial", []byte(shape+"\nsteps: [chaos 200]"))
		if err != nil {
			t.Fatal(err)
		}
		expand := func(seed uint64) Plan { return p.Expand(rand.New(rand.NewPCG(seed, 0))) }
		one := expand(1)
		if !reflect.DeepEqual(one, expand(1)) || reflect.DeepEqual(one, expand(2)) || one.Uses("chaos") {
			t.Errorf("with %s, the seed does not decide the steps", shape)
		}
		for _, verb := range []string{"kill-majority", "starve", "fill-metadata"} {
			if !one.Uses(verb) {
				t.Errorf("with %s, %s is never drawn", shape, verb)
			}
		}
		if one.Uses("damage") != (len(p.Regions) > 1 && !one.Automatic()) || one.Uses("give-up") {
			t.Errorf("with %s, every copy in a region is damaged: %v", shape, one.Uses("damage"))
		}
		if one.Uses("corrupt") != (p.Nodes > 1) {
			t.Errorf("with %s, disks are harmed: %v", shape, one.Uses("corrupt"))
		}
	}
}

func TestChaosDrawsEveryKindOfMove(t *testing.T) {
	p, err := Parse("trial", []byte("nodes: any\nsteps: [chaos 4]"))
	if err != nil {
		t.Fatal(err)
	}
	drawn := map[string]bool{}
	for seed := range uint64(50) {
		expanded := p.Expand(rand.New(rand.NewPCG(seed, 0)))
		drawn[fmt.Sprint(expanded.Nodes, " nodes")] = true
		for _, step := range expanded.Steps {
			drawn[step.Verb] = true
		}
		wipesRegion := func(s Step) bool {
			return s.Verb == "wipe" && (expanded.Nodes == 1 || slices.Contains(p.Regions, s.Words[0]))
		}
		if slices.ContainsFunc(expanded.Steps, wipesRegion) && expanded.RemoteAcks == 0 {
			t.Errorf("seed %d wipes a region that may have the only copy of a message", seed)
		}
	}
	for _, verb := range []string{"failover", "failback", "repoint", "home", "unmoved", "isolate-outbound", "isolate-inbound", "pause", "skew", "1 nodes", "3 nodes"} {
		if !drawn[verb] {
			t.Errorf("%s is never drawn", verb)
		}
	}
}

func FuzzParse(f *testing.F) {
	f.Add([]byte(example))
	for text := range mistakes {
		f.Add([]byte(text))
	}
	f.Fuzz(func(t *testing.T, text []byte) {
		if p, err := Parse("trial", text); err == nil && len(p.Expand(rand.New(rand.NewPCG(1, 0))).Steps) == 0 {
			t.Error("a drill with no steps was accepted")
		}
	})
}
