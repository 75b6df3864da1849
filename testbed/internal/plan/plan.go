// Package plan reads the YAML files that describe drills.
package plan

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"go.yaml.in/yaml/v3"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/geminga-mq/geminga/testbed/internal/deployment"
	"github.com/geminga-mq/geminga/testbed/internal/proxy"
)

const (
	// MaxSize bounds a drill's file.
	MaxSize = 1 << 20

	maxRegions = 5
	maxSteps   = 1000
	maxWait    = time.Hour
	minRate    = 50
	maxRate    = 10_000

	maxConsumers = 100

	// A majority that can decide without the home takes autoFailoverRegions.
	autoFailoverRegions = 3
)

// The optional workloads.
const Cumulative, Seeks, Readers, Restarts, Compaction = "cumulative", "seeks", "readers", "restarts", "compaction"

var workloads = []string{Cumulative, Seeks, Readers, Restarts, Compaction}

var regionName = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9_-]{0,62}$`)

// Plan is a drill: a deployment, and what befalls it.
type Plan struct {
	Name, About string
	Regions     []string
	Nodes       int // in each region
	// AnyNodes has Expand draw one node or three. Steps can name only what a region of one has.
	AnyNodes   bool
	RTT        time.Duration
	Bandwidth  proxy.Bandwidth
	Rate       int // messages a second in each region
	RemoteAcks int
	// AutoFailover is the home and its standbys, if the namespace has that policy.
	AutoFailover []string
	AfterSeconds int
	// Workloads are those of the optional ones that run, and Consumers how many ack cumulatively in each region.
	Workloads []string
	Consumers int
	// Patience bounds each wait for the deployment to recover.
	Patience time.Duration
	Steps    []Step
}

// Defaults is a plan with no steps.
func Defaults(name string) Plan {
	return Plan{
		Name: name, Regions: []string{"us-west", "eu-central", "ap-south"}, Nodes: 1,
		RTT: 20 * time.Millisecond, Rate: 200, Patience: time.Minute, Workloads: slices.Clone(workloads), Consumers: 1, AfterSeconds: 3,
	}
}

// Uses reports whether a step has one of the verbs.
func (p *Plan) Uses(verbs ...string) bool {
	return slices.ContainsFunc(p.Steps, func(s Step) bool { return slices.Contains(verbs, s.Verb) })
}

// Automatic reports whether the namespace fails over by itself.
func (p *Plan) Automatic() bool { return len(p.AutoFailover) > 0 }

// Runs reports whether the plan has one of the optional workloads.
func (p *Plan) Runs(workload string) bool { return slices.Contains(p.Workloads, workload) }

// Grows reports whether a region starts with one node, and gets the others by a step.
func (p *Plan) Grows(region string) bool {
	return slices.ContainsFunc(p.Steps, func(s Step) bool { return s.Verb == "grow" && s.Words[0] == region })
}

// NodesOf names the nodes of a region.
func (p *Plan) NodesOf(region string) (names []string) {
	for i := range p.Nodes {
		names = append(names, fmt.Sprint(region, "-", i+1))
	}
	return names
}

// drillKey matches, outside comments, a key that a drill has and a node's configuration has not.
var drillKey = regexp.MustCompile(`(?m)^([^#\n]*[{,])?\s*["']?(steps|about|rtt|workloads)["']?\s*:`)

// IsDrill reports whether a file, valid or not, is meant as a drill.
func IsDrill(text []byte) bool {
	text, err := asUTF8(text)
	return err == nil && drillKey.Match(text)
}

// asUTF8 turns a byte that is not UTF-8, as in a comment saved in Latin-1, into U+FFFD.
func asUTF8(text []byte) ([]byte, error) {
	text, _, err := transform.Bytes(unicode.BOMOverride(unicode.UTF8.NewDecoder()), text)
	return text, err
}

// Parse reads a drill. An error names the line at fault, where there is one.
func Parse(name string, text []byte) (Plan, error) {
	p := Defaults(name)
	if len(text) > MaxSize {
		return p, fmt.Errorf("a drill has at most %d MiB", MaxSize>>20)
	}
	text, err := asUTF8(text)
	if err != nil {
		return p, err
	}
	var document yaml.Node
	decoder := yaml.NewDecoder(bytes.NewReader(text))
	if err := decoder.Decode(&document); errors.Is(err, io.EOF) {
		return p, errors.New("it is empty; a drill needs at least `steps`")
	} else if err != nil {
		return p, syntaxError(text, err)
	}
	if !errors.Is(decoder.Decode(new(yaml.Node)), io.EOF) {
		return p, errors.New("it has more than one YAML document; put each drill in a file of its own")
	}
	top := document.Content[0]
	if top.Kind != yaml.MappingNode {
		return p, fmt.Errorf("line %d: a drill is a list of `key: value`, with at least `steps`", top.Line)
	}
	values := map[string]*yaml.Node{}
	for pair := range slices.Chunk(top.Content, 2) {
		key, value := pair[0].Value, pair[1]
		if values[key] != nil {
			return p, fmt.Errorf("line %d: %s comes twice", pair[0].Line, key)
		}
		if err := p.set(key, value); err != nil {
			return p, fmt.Errorf("line %d: %w", pair[0].Line, err)
		}
		values[key] = value
	}
	if err := deployment.CheckRegions(p.Regions, p.Nodes); err != nil {
		return p, fmt.Errorf("line %d: %w", values["regions"].Line, err)
	}
	if p.RemoteAcks >= len(p.Regions) {
		return p, fmt.Errorf("line %d: remoteAcks must be less than the number of regions, %d", values["remoteAcks"].Line, len(p.Regions))
	}
	if list := values["autoFailover"]; list != nil {
		if err := p.checkAutoFailover(); err != nil {
			return p, fmt.Errorf("line %d: %w", list.Line, err)
		}
	}
	if values["steps"] == nil {
		return p, errors.New("it has no `steps`")
	}
	for _, item := range values["steps"].Content {
		if item.Kind != yaml.ScalarNode {
			return p, fmt.Errorf("line %d: a step is one line of words with no colon, such as `- kill %s`", item.Line, p.Regions[0])
		}
		if err := p.Add(item.Value); err != nil {
			return p, fmt.Errorf("line %d: %w", item.Line, err)
		}
	}
	return p, nil
}

func (p *Plan) checkAutoFailover() error {
	if len(p.Regions) < autoFailoverRegions {
		return fmt.Errorf("autoFailover needs %d regions or more", autoFailoverRegions)
	}
	if distinct := slices.Compact(slices.Sorted(slices.Values(p.AutoFailover))); len(distinct) < max(2, len(p.AutoFailover)) {
		return errors.New("autoFailover must be a list of the home and its standbys, each once")
	}
	for _, region := range p.AutoFailover {
		if err := p.checkWord("REGION", region); err != nil {
			return err
		}
	}
	return nil
}

// syntaxError names the slips that come with pasted text, where the library names only a symptom, on another line.
func syntaxError(text []byte, err error) error {
	for i, line := range strings.Split(string(text), "\n") {
		switch rest := strings.TrimLeft(line, " -"); {
		case strings.HasPrefix(line, "```"):
			return fmt.Errorf("line %d is a Markdown code fence, not YAML", i+1)
		case strings.HasPrefix(rest, "\t") && strings.TrimSpace(rest) != "":
			return fmt.Errorf("line %d has a tab, and YAML is indented with spaces", i+1)
		case strings.HasPrefix(rest, "\u00a0") || strings.Contains(rest, ":\u00a0"):
			return fmt.Errorf("line %d has a no-break space where YAML needs a plain one", i+1)
		}
	}
	return errors.New(strings.TrimPrefix(err.Error(), "yaml: "))
}

func (p *Plan) set(key string, value *yaml.Node) (err error) {
	switch key {
	case "about":
		if value.Kind != yaml.ScalarNode {
			return errors.New("about must be text")
		}
		p.About = strings.TrimSpace(value.Value)
	case "regions":
		if value.Kind != yaml.SequenceNode || len(value.Content) > maxRegions {
			return fmt.Errorf("regions must be a list of up to %d names, such as [east, west]", maxRegions)
		}
		p.Regions = nil
		for _, item := range value.Content {
			if item.Kind != yaml.ScalarNode || !regionName.MatchString(item.Value) || item.Value == Picked {
				return fmt.Errorf("%q cannot name a region; use letters, digits, - and _, and not the word %q", item.Value, Picked)
			}
			p.Regions = append(p.Regions, item.Value)
		}
	case "nodes":
		p.AnyNodes = value.Value == "any"
		if p.AnyNodes {
			break
		}
		p.Nodes, err = number(key, value.Value, 1, 15)
		if err == nil {
			err = deployment.CheckNodes(p.Nodes)
		}
	case "rtt":
		p.RTT, err = duration(key, value.Value, 0, 2*time.Second)
	case "bandwidth":
		p.Bandwidth, err = proxy.ParseBandwidth(value.Value)
	case "rate":
		p.Rate, err = number(key, value.Value, minRate, maxRate)
	case "remoteAcks":
		p.RemoteAcks, err = number(key, value.Value, 0, maxRegions-1)
	case "autoFailover":
		for _, item := range value.Content {
			p.AutoFailover = append(p.AutoFailover, item.Value)
		}
	case "afterSeconds":
		p.AfterSeconds, err = number(key, value.Value, 2, 3600)
	case "workloads":
		p.Workloads = nil
		for _, item := range value.Content {
			p.Workloads = append(p.Workloads, item.Value)
		}
		if value.Kind != yaml.SequenceNode || slices.ContainsFunc(p.Workloads, func(name string) bool { return !slices.Contains(workloads, name) }) {
			return fmt.Errorf("workloads must be a list of any of [%s]", strings.Join(workloads, ", "))
		}
	case "consumers":
		p.Consumers, err = number(key, value.Value, 1, maxConsumers)
	case "patience":
		p.Patience, err = duration(key, value.Value, time.Second, maxWait)
	case "steps":
		if value.Kind != yaml.SequenceNode || len(value.Content) == 0 || len(value.Content) > maxSteps {
			return fmt.Errorf("steps must be a list of 1 to %d lines", maxSteps)
		}
	default:
		return fmt.Errorf("there is no key %q; the keys are about, regions, nodes, rtt, bandwidth, rate, remoteAcks, autoFailover, afterSeconds, workloads, consumers, patience and steps", key)
	}
	return err
}

func number(what, text string, least, most int) (int, error) {
	n, err := strconv.Atoi(text)
	if err != nil || n < least || n > most {
		return 0, fmt.Errorf("%s must be a whole number from %d to %d, not %q", what, least, most, text)
	}
	return n, nil
}

func duration(what, text string, least, most time.Duration) (time.Duration, error) {
	d, err := time.ParseDuration(text)
	if err != nil || d < least || d > most {
		return 0, fmt.Errorf("%s must be a time with its unit, from %v to %v, not %q", what, least, most, text)
	}
	return d, nil
}
