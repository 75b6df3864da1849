package plan

import (
	"errors"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"
	"time"
)

// Picked is the target that stands for the node of the latest `pick`.
const Picked = "it"

// Step is a verb and its words, which Add has checked.
type Step struct {
	Verb  string
	Words []string
}

func (s Step) String() string { return strings.Join(append([]string{s.Verb}, s.Words...), " ") }

// Duration is the step's last word, for a verb that ends in one.
func (s Step) Duration() time.Duration {
	d, _ := time.ParseDuration(s.Words[len(s.Words)-1])
	return d
}

// grammar has the words that each verb takes. The last may end in "..." for one or more, or in "?" for any number.
var grammar = map[string]string{
	"wait": "DURATION", "progress": "REGION?", "repaired": "", "agree": "", "replaced": "", "pick": "owner|any REGION",
	"kill": "TARGET...", "stop": "TARGET...", "start": "TARGET...", "pause": "TARGET...", "resume": "TARGET...",
	"cut": "TARGET TARGET", "cut-one-way": "TARGET TARGET", "isolate": "TARGET...", "heal": "",
	"wipe": "TARGET...", "corrupt": "TARGET...", "truncate": "TARGET...", "skew": "TARGET OFFSET",
	"power-off": "TARGET...", "fill": "TARGET...", "free": "TARGET...", "hoard": "REGION", "release": "REGION",
	"policy": "REGION NAME NUMBER", "topic-policy": "REGION NAME NUMBER",
	"failover": "REGION REGION", "force-failover": "REGION REGION", "failback": "REGION", "repoint": "REGION REGION",
	"home": "REGION...", "unmoved": "", "isolate-outbound": "REGION", "isolate-inbound": "REGION",
	"upgrade": "TARGET...", "downgrade": "TARGET...", "finalize": "REGION...",
	"kill-majority": "REGION", "grow": "REGION", "starve": "TARGET...", "relieve": "TARGET...",
	"damage": "REGION copied|uncopied", "give-up": "REGION", "copy": "TARGET...", "put-back": "TARGET...",
	"fill-metadata": "REGION", "free-metadata": "",
	"chaos": "ROUNDS",
}

// prerequisites has, for a verb, the one that an earlier step must have.
var prerequisites = map[string]string{
	"replaced": "pick", "downgrade": "upgrade", "give-up": "damage", "put-back": "copy", "relieve": "starve", "free-metadata": "fill-metadata",
}

// automatic has the verbs that need autoFailover, as true, and those that cannot be used with it.
var automatic = map[string]bool{"home": true, "unmoved": true, "failover": false, "force-failover": false, "repoint": false, "upgrade": false}

var policyName = regexp.MustCompile(`^[A-Za-z]+$`)

// Add checks a line and makes it the last step.
func (p *Plan) Add(line string) error {
	words := strings.Fields(line)
	if len(words) == 0 {
		return errors.New("the step is empty")
	}
	step := Step{words[0], words[1:]}
	form, known := grammar[step.Verb]
	if !known {
		return fmt.Errorf("there is no step %q; the steps are %s", step.Verb, strings.Join(slices.Sorted(maps.Keys(grammar)), ", "))
	}
	kinds := strings.Fields(strings.TrimRight(form, ".?"))
	least, most := len(kinds), len(kinds)
	if strings.HasSuffix(form, "?") {
		least, most, form = 0, len(words), "["+kinds[0]+"...]"
	} else if strings.HasSuffix(form, "...") {
		most = len(words)
	}
	if len(step.Words) < least || len(step.Words) > most {
		return fmt.Errorf("write `%s`, not `%v`", strings.TrimSpace(step.Verb+" "+form), step)
	}
	for i, word := range step.Words {
		if err := p.checkWord(kinds[min(i, len(kinds)-1)], word); err != nil {
			return fmt.Errorf("%s: %w", step.Verb, err)
		}
	}
	if earlier, ok := prerequisites[step.Verb]; ok && !p.Uses(earlier) {
		return fmt.Errorf("%s needs the step `%s` before it", step.Verb, earlier)
	}
	if needed, ok := automatic[step.Verb]; ok && needed && !p.Automatic() {
		return fmt.Errorf("%s needs the key `autoFailover`", step.Verb)
	} else if ok && !needed && p.Automatic() {
		return fmt.Errorf("%s cannot be used with `autoFailover`; `failback REGION` moves the home", step.Verb)
	}
	if step.Verb == "grow" && (p.Nodes == 1 || p.Grows(step.Words[0])) {
		return errors.New("a region grows once, from one node to `nodes`, which must be 3 or more")
	}
	if len(kinds) == 2 && kinds[0] == kinds[1] && step.Words[0] == step.Words[1] && step.Verb != "repoint" {
		return fmt.Errorf("%s: both sides are %s", step.Verb, step.Words[0])
	}
	p.Steps = append(p.Steps, step)
	return nil
}

func (p *Plan) checkWord(kind, word string) (err error) {
	switch kind {
	case "DURATION":
		_, err = duration("the wait", word, 0, maxWait)
	case "OFFSET":
		_, err = duration("the offset", word, -24*time.Hour, 24*time.Hour)
	case "NUMBER":
		_, err = number("the value", word, 0, 1<<31-1)
	case "ROUNDS":
		_, err = number("the rounds", word, 1, maxSteps)
	case "NAME":
		if !policyName.MatchString(word) {
			return fmt.Errorf("%q cannot name a policy", word)
		}
	case "REGION":
		if !slices.Contains(p.Regions, word) {
			return fmt.Errorf("there is no region %q; the regions are %s", word, strings.Join(p.Regions, ", "))
		}
	case "TARGET":
		targets := slices.Clone(p.Regions)
		for _, region := range p.Regions {
			targets = append(targets, p.NodesOf(region)...)
		}
		if word == Picked && !p.Uses("pick") {
			return fmt.Errorf("%q needs a `pick` step before it", Picked)
		} else if word != Picked && !slices.Contains(targets, word) {
			return fmt.Errorf("there is no region or node %q; the targets are %s", word, strings.Join(targets, ", "))
		}
	default:
		if choices := strings.Split(kind, "|"); !slices.Contains(choices, word) {
			return fmt.Errorf("write %s, not %q", strings.Join(choices, " or "), word)
		}
	}
	return err
}
