package drill

import (
	"cmp"
	"context"
	"errors"
	"fmt"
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
	"github.com/geminga-mq/geminga/testbed/internal/workload"
)

// inject takes a step that needs a deployment of the drill's own.
func (e *exercise) inject(ctx context.Context, step plan.Step) (remark string, err error) {
	words, nodes := step.Words, e.site.nodesOf(step.Words...)
	switch step.Verb {
	case "pick":
		err = e.pick(ctx, words[0], words[1])
		return e.site.picked, err
	case "replaced":
		return e.awaitTakeover(ctx)
	case "truncate":
		return truncate(nodes)
	case "skew":
		return "", e.skew(nodes, step.Duration())
	case "power-off":
		return e.powerOff(ctx, nodes)
	case "fill":
		return "", e.fill(ctx, nodes)
	case "free":
		for _, n := range nodes {
			n.filled, err = false, cmp.Or(err, n.disk.Free())
		}
		return "", err
	case "upgrade":
		return e.roll(ctx, nodes, e.site.binaries.Current)
	case "downgrade":
		return e.roll(ctx, nodes, e.site.binaries.Previous)
	case "finalize":
		return e.finalize(ctx, words)
	case "isolate-outbound", "isolate-inbound":
		return "", e.isolateOneWay(ctx, words[0], step.Verb == "isolate-outbound")
	case "kill-majority":
		return e.killMajority(ctx, nodes)
	case "grow":
		return "", e.grow(ctx, words[0])
	case "starve":
		return "", e.starve(nodes)
	case "relieve":
		relieve(nodes)
		return "", nil
	case "damage":
		return e.damage(words[0], words[1] == "copied")
	case "give-up":
		return e.giveUp(ctx, words[0])
	case "copy":
		return "", e.copyFolders(nodes)
	case "put-back":
		return "", e.putBack(nodes)
	case "fill-metadata":
		return e.fillMetadata(ctx, words[0])
	case "free-metadata":
		return "", e.freeMetadata(ctx)
	case "hoard":
		return e.hoard(ctx, words[0])
	case "release":
		return "", e.release(ctx, words[0])
	}
	return e.fault(ctx, step.Verb, words...)
}

// fault injects one of the deployment's own faults, and keeps track of it.
func (e *exercise) fault(ctx context.Context, verb string, targets ...string) (remark string, err error) {
	s, began := e.site, e.load.Now()
	if verb == "heal" {
		for i, cut := range e.history.Cuts {
			e.history.Cuts[i].Until = cmp.Or(cut.Until, began)
		}
	}
	if slices.Contains([]string{"kill", "stop", "pause"}, verb) {
		relieve(s.nodesOf(targets...))
	}
	if remark, err = s.Inject(ctx, deployment.Fault{Verb: verb, Targets: targets}); err != nil {
		return "", err
	}
	s.cut = s.cut && verb != "heal" || slices.Contains([]string{"cut", "cut-one-way", "isolate"}, verb)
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
	for _, region := range e.plan.Regions {
		if s.CutOff(region) && !slices.ContainsFunc(e.history.Cuts, func(c judge.Cut) bool { return c.Region == region && c.Until == 0 }) {
			e.history.Cuts = append(e.history.Cuts, judge.Cut{Region: region, Span: judge.Span{From: e.load.Now()}})
		}
		nodes := s.nodesOf(region)
		if _, known := s.outages[region]; !known && !slices.ContainsFunc(nodes, func(n *node) bool { return !n.down }) {
			s.outages[region] = judge.Break{Region: region, From: began, Until: e.load.Now()}
		}
		if !slices.ContainsFunc(nodes, func(n *node) bool { return !n.wiped }) {
			e.noteBreak(region, func(b *judge.Break) { b.Wiped, b.Left = true, b.Left || e.plan.Automatic() })
		}
	}
	return remark, err
}

func (e *exercise) killMajority(ctx context.Context, nodes []*node) (remark string, err error) {
	var names []string
	for _, i := range e.random.Perm(len(nodes))[:len(nodes)/2+1] {
		names = append(names, nodes[i].Name)
	}
	_, err = e.fault(ctx, "kill", names...)
	return strings.Join(names, ", "), err
}

// grow follows the manual: the first node is stopped, and started with the new ones from a file that lists them all.
func (e *exercise) grow(ctx context.Context, region string) error {
	if _, err := e.fault(ctx, "stop", region); err != nil {
		return err
	}
	if err := e.site.Grow(region); err != nil {
		return err
	}
	for _, n := range e.site.nodes {
		if n.Region == region && n.unlisted {
			n.unlisted, n.down = false, true
		}
	}
	// Until the new nodes have served, a start takes them for wiped ones, and does not wait for them.
	return e.eventually(ctx, func() error {
		remark, err := e.fault(ctx, "start", region)
		if err == nil && remark != "" {
			return fmt.Errorf("the new nodes of %s do not serve", region)
		}
		return err
	})
}

func (e *exercise) pick(ctx context.Context, how, region string) error {
	nodes := e.site.nodesOf(region)
	if how == "any" {
		e.site.picked = nodes[e.random.IntN(len(nodes))].Name
		return nil
	}
	return e.eventually(ctx, func() (err error) {
		e.site.picked, err = e.owner(ctx, e.admin, region)
		return err
	})
}

// owner names the node that owns the first topic. After a failover it may be in another region.
func (e *exercise) owner(ctx context.Context, asked admin, region string) (string, error) {
	var owner struct{ BrokerURL string }
	path := "/lookup/v2/topic/persistent/" + e.namespace + "/" + workload.Ordered
	if err := asked.call(ctx, region, http.MethodGet, path, nil, &owner); err != nil {
		return "", err
	}
	i := slices.IndexFunc(e.site.nodes, func(n *node) bool { return n.Pulsar == owner.BrokerURL })
	if i < 0 {
		return "", fmt.Errorf("the lookup names %q, which is no node", owner.BrokerURL)
	}
	return e.site.nodes[i].Name, nil
}

// awaitTakeover waits until the others of its region name another owner than the picked node.
func (e *exercise) awaitTakeover(ctx context.Context) (remark string, err error) {
	picked, others := e.site.nodesOf(e.site.picked)[0], e.admin
	others.addresses = func(region string) []string {
		return slices.DeleteFunc(e.site.addresses(region), func(address string) bool { return address == picked.HTTP })
	}
	err = e.eventually(ctx, func() error {
		owner, err := e.owner(ctx, others, picked.Region)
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

func (e *exercise) skew(nodes []*node, offset time.Duration) error {
	if err := refuseRunning(nodes); err != nil {
		return err
	}
	binary := filepath.Join(e.dir, "geminga-at-"+offset.String())
	if _, err := os.Stat(binary); err != nil {
		if err := skew.Copy(binary, offset); err != nil {
			return err
		}
	}
	for _, n := range nodes {
		n.offset = offset
		e.site.UseBinary(n.Name, binary)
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
func (e *exercise) powerOff(ctx context.Context, nodes []*node) (remark string, err error) {
	if running := e.site.names(func(n *node) bool { return !n.down && slices.Contains(nodes, n) }); len(running) > 0 {
		if _, err := e.fault(ctx, "pause", running...); err != nil {
			return "", err
		}
	}
	var losses []string
	for _, n := range nodes {
		lost, err := n.disk.PowerOff(e.random, func() error {
			_, err := e.fault(context.WithoutCancel(ctx), "kill", n.Name)
			return err
		})
		if err != nil {
			return "", err
		}
		losses = append(losses, fmt.Sprintf("%d on %s", lost, n.Name))
	}
	return "unsynced pages lost: " + strings.Join(losses, ", "), nil
}
