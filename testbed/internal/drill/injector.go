package drill

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/geminga-mq/geminga/testbed/internal/damage"
	"github.com/geminga-mq/geminga/testbed/internal/deployment"
	"github.com/geminga-mq/geminga/testbed/internal/judge"
	"github.com/geminga-mq/geminga/testbed/internal/plan"
	"github.com/geminga-mq/geminga/testbed/internal/skew"
)

// injector brings faults about on a site, and knows which are in effect.
type injector struct {
	plan      *plan.Plan
	random    *rand.Rand
	dir       string // for copies of folders and of the binary
	admin     admin
	namespace *namespace
	site      *site
	recorder  *recorder
	statuses  *statusPoller

	picked   string
	cut      bool
	hoarded  []string
	metadata metadataFiller
	// copies has, by node, when its folder was copied.
	copies map[string]time.Duration
	// damaged has the regions that hold a message with no sound copy anywhere.
	damaged  []string
	troubles troubles
}

// resolve names the picked node in a step.
func (in *injector) resolve(step plan.Step) plan.Step {
	step.Words = slices.Clone(step.Words)
	for i, word := range step.Words {
		if word == plan.Picked {
			step.Words[i] = in.picked
		}
	}
	return step
}

// undoFaults returns the steps that would end every fault that is in effect.
func (in *injector) undoFaults() (steps []plan.Step) {
	if in.cut {
		steps = append(steps, plan.Step{Verb: "heal"})
	}
	for _, step := range []plan.Step{
		{Verb: "relieve", Words: in.site.names(func(n *node) bool { return n.relieve != nil })},
		{Verb: "free", Words: in.site.names(func(n *node) bool { return n.filled })},
		{Verb: "resume", Words: in.site.names(func(n *node) bool { return n.paused })},
		{Verb: "start", Words: in.site.names(func(n *node) bool { return n.down })},
	} {
		if len(step.Words) > 0 {
			steps = append(steps, step)
		}
	}
	if in.metadata.region != "" {
		steps = append(steps, plan.Step{Verb: "free-metadata"})
	}
	for _, region := range in.hoarded {
		steps = append(steps, plan.Step{Verb: "release", Words: []string{region}})
	}
	return steps
}

// inject takes a step that needs a deployment of the drill's own.
func (in *injector) inject(ctx context.Context, step plan.Step) (remark string, err error) {
	words, nodes := step.Words, in.site.nodesOf(step.Words...)
	switch step.Verb {
	case "pick":
		err = in.pick(ctx, words[0], words[1])
		return in.picked, err
	case "replaced":
		return in.awaitTakeover(ctx)
	case "truncate":
		return truncate(nodes)
	case "skew":
		return "", in.skew(nodes, step.Duration())
	case "power-off":
		return in.powerOff(ctx, nodes)
	case "fill":
		return "", in.fill(ctx, nodes)
	case "free":
		for _, n := range nodes {
			n.filled, err = false, cmp.Or(err, n.disk.Free())
		}
		return "", err
	case "upgrade":
		return in.roll(ctx, nodes, in.site.binaries.Current)
	case "downgrade":
		return in.roll(ctx, nodes, in.site.binaries.Previous)
	case "finalize":
		return in.finalize(ctx, words)
	case "isolate-outbound", "isolate-inbound":
		return "", in.isolateOneWay(ctx, words[0], step.Verb == "isolate-outbound")
	case "kill-majority":
		return in.killMajority(ctx, nodes)
	case "grow":
		return "", in.grow(ctx, words[0])
	case "starve":
		return "", in.starve(nodes)
	case "relieve":
		relieve(nodes)
		return "", nil
	case "damage":
		return in.damage(words[0], words[1] == "copied")
	case "give-up":
		return in.giveUp(ctx, words[0])
	case "copy":
		return "", in.copyFolders(nodes)
	case "put-back":
		return "", in.putBack(nodes)
	case "fill-metadata":
		if remark, err = in.metadata.fill(ctx, words[0]); err != nil {
			return "", err
		}
		return remark, in.awaitProblem(ctx, words[0], "metadata store")
	case "free-metadata":
		return "", in.metadata.free(ctx)
	case "hoard":
		return in.hoard(ctx, words[0])
	case "release":
		return "", in.release(ctx, words[0])
	}
	return in.fault(ctx, step.Verb, words...)
}

// fault injects one of the deployment's own faults, and keeps track of it.
func (in *injector) fault(ctx context.Context, verb string, targets ...string) (remark string, err error) {
	s, began := in.site, in.recorder.load.Now()
	if verb == "heal" {
		for i, cut := range in.recorder.history.Cuts {
			in.recorder.history.Cuts[i].Until = cmp.Or(cut.Until, began)
		}
	}
	if slices.Contains([]string{"kill", "stop", "pause"}, verb) {
		relieve(s.nodesOf(targets...))
	}
	if remark, err = s.Inject(ctx, deployment.Fault{Verb: verb, Targets: targets}); err != nil {
		return "", err
	}
	in.cut = in.cut && verb != "heal" || slices.Contains([]string{"cut", "cut-one-way", "isolate"}, verb)
	for _, n := range s.nodesOf(targets...) {
		switch verb {
		case "kill", "stop":
			n.down, n.paused = true, false
		case "pause", "resume":
			n.paused = verb == "pause"
		case "wipe":
			n.wiped = true
		case "start":
			n.down, n.wiped, n.putBack = false, false, false
			delete(s.outages, n.Region)
			err = cmp.Or(err, checkClock(ctx, n))
		}
	}
	s.balance()
	for _, region := range in.plan.Regions {
		if s.CutOff(region) && !slices.ContainsFunc(in.recorder.history.Cuts, func(c judge.Cut) bool { return c.Region == region && c.Until == 0 }) {
			in.recorder.history.Cuts = append(in.recorder.history.Cuts, judge.Cut{Region: region, Span: judge.Span{From: in.recorder.load.Now()}})
		}
		nodes := s.nodesOf(region)
		if _, known := s.outages[region]; !known && !slices.ContainsFunc(nodes, func(n *node) bool { return !n.down }) {
			s.outages[region] = judge.Break{Region: region, From: began, Until: in.recorder.load.Now()}
		}
		if !slices.ContainsFunc(nodes, func(n *node) bool { return !n.wiped }) {
			in.recorder.noteBreak(s.outages[region], func(b *judge.Break) { b.Wiped, b.Left = true, b.Left || in.plan.Automatic() })
		}
	}
	return remark, err
}

func (in *injector) killMajority(ctx context.Context, nodes []*node) (remark string, err error) {
	var names []string
	for _, i := range in.random.Perm(len(nodes))[:len(nodes)/2+1] {
		names = append(names, nodes[i].Name)
	}
	_, err = in.fault(ctx, "kill", names...)
	return strings.Join(names, ", "), err
}

// grow follows the manual: the first node is stopped, and started with the new ones from a file that lists them all.
func (in *injector) grow(ctx context.Context, region string) error {
	if _, err := in.fault(ctx, "stop", region); err != nil {
		return err
	}
	if err := in.site.Grow(region); err != nil {
		return err
	}
	for _, n := range in.site.nodes {
		if n.Region == region && n.unlisted {
			n.unlisted, n.down = false, true
		}
	}
	// Until the new nodes have served, a start takes them for wiped ones, and does not wait for them.
	return in.admin.retry(ctx, func() error {
		remark, err := in.fault(ctx, "start", region)
		if err == nil && remark != "" {
			return fmt.Errorf("the new nodes of %s do not serve", region)
		}
		return err
	})
}

func (in *injector) pick(ctx context.Context, how, region string) error {
	nodes := in.site.nodesOf(region)
	if how == "any" {
		in.picked = nodes[in.random.IntN(len(nodes))].Name
		return nil
	}
	return in.admin.retry(ctx, func() (err error) {
		in.picked, err = in.site.owner(ctx, in.admin, in.namespace.name, region)
		return err
	})
}

// awaitTakeover waits until the others of its region name another owner than the picked node.
func (in *injector) awaitTakeover(ctx context.Context) (remark string, err error) {
	picked, others := in.site.nodesOf(in.picked)[0], in.admin
	others.addresses = func(region string) []string {
		return slices.DeleteFunc(in.site.addresses(region), func(address string) bool { return address == picked.HTTP })
	}
	err = in.admin.retry(ctx, func() error {
		owner, err := in.site.owner(ctx, others, in.namespace.name, picked.Region)
		remark = "by " + owner
		if owner == picked.Name {
			return fmt.Errorf("%s is still the owner", owner)
		}
		return err
	})
	return remark, err
}

func refuseRunning(nodes []*node) error {
	if i := slices.IndexFunc(nodes, func(n *node) bool { return !n.down }); i >= 0 {
		return fmt.Errorf("%s is running; stop or kill it first", nodes[i].Name)
	}
	return nil
}

func truncate(nodes []*node) (remark string, err error) {
	if err := refuseRunning(nodes); err != nil {
		return "", err
	}
	total := 0
	for _, n := range nodes {
		gone, err := damage.Truncate(filepath.Join(n.Data, "ledgers"))
		if err != nil {
			return "", err
		}
		total += gone
	}
	if total == 0 {
		return "", errors.New("there is nothing to truncate: no messages are stored there")
	}
	return fmt.Sprintf("cut off %d stored entries", total), nil
}

func (in *injector) skew(nodes []*node, offset time.Duration) error {
	if err := refuseRunning(nodes); err != nil {
		return err
	}
	binary := filepath.Join(in.dir, "geminga-at-"+offset.String())
	if _, err := os.Stat(binary); err != nil {
		if err := skew.Copy(binary, offset); err != nil {
			return err
		}
	}
	for _, n := range nodes {
		n.offset = offset
		in.site.UseBinary(n.Name, binary)
	}
	return nil
}

// checkClock makes sure, by the date on an answer, that a node whose clock is to be off has one that is.
func checkClock(ctx context.Context, n *node) error {
	if n.offset == 0 {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, n.HTTP+"/admin/v2/brokers/version", nil)
	if err != nil {
		return err
	}
	earliest := time.Now().Add(n.offset - 2*time.Second)
	response, err := loopback.Do(request)
	if err != nil {
		return err
	}
	response.Body.Close()
	date, err := http.ParseTime(response.Header.Get("Date"))
	if err == nil && (date.Before(earliest) || date.After(time.Now().Add(n.offset+time.Second))) {
		return fmt.Errorf("the clock of %s is off by %v, not by %v", n.Name, time.Until(date).Round(time.Second), n.offset)
	}
	return err
}

// powerOff freezes all the nodes before it touches a disk, so that none sees another go, or gets an error from its own.
func (in *injector) powerOff(ctx context.Context, nodes []*node) (remark string, err error) {
	if running := in.site.names(func(n *node) bool { return !n.down && slices.Contains(nodes, n) }); len(running) > 0 {
		if _, err := in.fault(ctx, "pause", running...); err != nil {
			return "", err
		}
	}
	var losses []string
	for _, n := range nodes {
		lost, err := n.disk.PowerOff(in.random, func() error {
			_, err := in.fault(context.WithoutCancel(ctx), "kill", n.Name)
			return err
		})
		if err != nil {
			return "", err
		}
		losses = append(losses, fmt.Sprintf("%d on %s", lost, n.Name))
	}
	return "unsynced pages lost: " + strings.Join(losses, ", "), nil
}

// isolateOneWay stops what a region sends to all the others, or what they send to it.
func (in *injector) isolateOneWay(ctx context.Context, region string, outbound bool) error {
	for _, other := range in.plan.Regions {
		pair := []string{region, other}
		if !outbound {
			slices.Reverse(pair)
		}
		if other == region {
			continue
		}
		if _, err := in.fault(ctx, "cut-one-way", pair...); err != nil {
			return err
		}
	}
	return nil
}

// awaitProblem waits until a region's status has a problem with all the words in it.
func (in *injector) awaitProblem(ctx context.Context, region string, words ...string) error {
	return in.admin.retry(ctx, func() error {
		in.noteTroubles()
		var answer verdict
		if err := in.admin.call(ctx, region, http.MethodGet, statusPath, nil, &answer); err != nil {
			return err
		}
		for _, problem := range answer.Problems {
			if !answer.Healthy && !slices.ContainsFunc(words, func(word string) bool { return !strings.Contains(problem, word) }) {
				return nil
			}
		}
		return fmt.Errorf("the status of %s has no problem that says %q; it has %q", region, words, answer.Problems)
	})
}

// noteTroubles tells the judge what the steps have left wrong, and the poller which nodes run.
func (in *injector) noteTroubles() {
	for _, region := range in.plan.Regions {
		var present []string
		for _, n := range in.site.nodesOf(region) {
			if n.down || n.paused {
				present = append(present, n.Name+" did not run")
			}
		}
		if slices.Contains(in.damaged, region) {
			present = append(present, "a message had no sound copy")
		}
		if in.metadata.full && in.metadata.region == region {
			present = append(present, "its metadata store was full")
		}
		in.troubles.observe(region, present, in.recorder.load.Now())
		in.statuses.ask(region, in.site.addresses(region))
	}
}
