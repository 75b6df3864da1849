package drill

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"

	"github.com/geminga-mq/geminga/testbed/internal/damage"
	"github.com/geminga-mq/geminga/testbed/internal/judge"
	"github.com/geminga-mq/geminga/testbed/internal/workload"
)

// How a message loses every copy that its region has, and how it is given up.

// packMessages is the most messages of the workload that share a checksum: 16 KiB of entries, or one batch.
const packMessages = 64

// damage changes a byte of one of the region's own messages, on each node. A copied one is of the topic that has no
// local messages, and far from its end, since its neighbours on disk go with it.
func (in *injector) damage(region string, copied bool) (remark string, err error) {
	nodes := in.site.nodesOf(region)
	if err := refuseRunning(nodes); err != nil {
		return "", err
	}
	var h judge.History
	in.recorder.load.Record(&h)
	producer, kind := region+"/"+workload.Steady, "uncopied"
	if copied {
		producer, kind = region+"/"+workload.Bulk, "copied"
	}
	candidates := receipted(&h, producer, region, copied)
	if !copied {
		candidates = slices.DeleteFunc(candidates, func(m judge.Message) bool { return !in.confined(&h, region, m) })
	}
	if len(candidates) == 0 {
		return "", fmt.Errorf("%s has no receipted message that is sure to be %s", region, kind)
	}
	victim, hit := candidates[in.random.IntN((len(candidates)+1)/2)], 0
	for _, n := range nodes {
		count, err := damage.Payload(filepath.Join(n.Data, "ledgers"), workload.Payload(victim))
		hit += count
		if err != nil {
			return "", err
		}
	}
	if hit == 0 {
		return "", fmt.Errorf("%v is on no disk of %s", victim, region)
	}
	if !copied {
		in.recorder.history.Damaged += max(packMessages, in.plan.Rate/10)
		in.damaged = append(in.damaged, region)
	}
	return fmt.Sprintf("%v; copies hit: %d", victim, hit), nil
}

// receipted returns a producer's receipted messages of which a consumer has got a copy from the region, or the others.
func receipted(h *judge.History, producer, region string, copied bool) (messages []judge.Message) {
	abroad := map[int]bool{}
	for _, consumer := range h.Consumers {
		for _, read := range consumer.Reads {
			if read.Producer == producer && read.From == region {
				abroad[read.Number] = true
			}
		}
	}
	for _, p := range h.Producers {
		for number, send := range p.Sends {
			if p.Name == producer && send.Outcome == judge.Receipted && abroad[number] == copied {
				messages = append(messages, judge.Message{Producer: producer, Number: number})
			}
		}
	}
	return messages
}

// confined reports whether a message cannot have left its region: every other has been down since before the send.
// A cut is not enough, since it holds bytes back and lets them through when it heals.
func (in *injector) confined(h *judge.History, region string, m judge.Message) bool {
	p := h.Producers[slices.IndexFunc(h.Producers, func(p judge.Producer) bool { return p.Name == m.Producer })]
	return !slices.ContainsFunc(in.plan.Regions, func(other string) bool {
		outage, down := in.site.outages[other]
		return other != region && (!down || outage.Until > p.Sends[m.Number].Sent)
	})
}

// giveUp does as an operator would: it waits until the status names the topic, and runs the command.
func (in *injector) giveUp(ctx context.Context, region string) (remark string, err error) {
	if err := in.awaitProblem(ctx, region, "no sound copy", workload.Ordered); err != nil {
		return "", err
	}
	in.damaged = slices.DeleteFunc(in.damaged, func(damaged string) bool { return damaged == region })
	var listed struct {
		Ledgers []struct {
			Entries [][2]int
		}
	}
	// It is refused while a region that may hold a copy is out of reach.
	err = in.admin.retry(ctx, func() error {
		addresses := in.site.addresses(region)
		if len(addresses) == 0 {
			return fmt.Errorf("no node of %s is running", region)
		}
		ctx, cancel := context.WithTimeout(ctx, in.plan.Patience)
		defer cancel()
		var complaint bytes.Buffer
		command := exec.CommandContext(ctx, in.site.binaries.Current, "ledgers", "give-up", in.namespace.name+"/"+workload.Ordered, "--yes", "--json", "--url", addresses[0])
		command.Stderr = &complaint
		output, err := command.Output()
		if err != nil {
			return fmt.Errorf("%w: %s", err, bytes.TrimSpace(complaint.Bytes()))
		}
		return json.Unmarshal(output, &listed)
	})
	if err != nil {
		return "", err
	}
	count := 0
	for _, ledger := range listed.Ledgers {
		for _, run := range ledger.Entries {
			count += run[1] - run[0] + 1
		}
	}
	if count == 0 {
		return "", errors.New("it listed no entry")
	}
	if in.recorder.history.GivenUp == nil {
		in.recorder.history.GivenUp = map[string]int{}
	}
	in.recorder.history.GivenUp[region] += count
	return fmt.Sprint("entries given up: ", count), nil
}

// How a node's folder is copied, and later replaced by that copy, as by an operator with a backup.

func (in *injector) copyOf(n *node) string { return filepath.Join(in.dir, "copies", n.Name) }

func replaceFolder(folder, original string) error {
	return cmp.Or(os.RemoveAll(folder), os.CopyFS(folder, os.DirFS(original)))
}

func (in *injector) copyFolders(nodes []*node) error {
	if err := refuseRunning(nodes); err != nil {
		return err
	}
	for _, n := range nodes {
		in.copies[n.Name] = in.recorder.load.Now()
		if err := replaceFolder(in.copyOf(n), n.Data); err != nil {
			return err
		}
	}
	return nil
}

// putBack tells the judge of a region that has gone back as a whole. While one of its nodes has not, nothing may be lost.
func (in *injector) putBack(nodes []*node) error {
	if err := refuseRunning(nodes); err != nil {
		return err
	}
	for _, n := range nodes {
		if _, ok := in.copies[n.Name]; !ok {
			return fmt.Errorf("the folder of %s has not been copied", n.Name)
		}
		if err := replaceFolder(n.Data, in.copyOf(n)); err != nil {
			return err
		}
		n.putBack = true
		if all := in.site.nodesOf(n.Region); !slices.ContainsFunc(all, func(n *node) bool { return !n.putBack }) {
			b := in.site.outages[n.Region]
			b.Copied = b.From
			for _, n := range all {
				b.Copied = min(b.Copied, in.copies[n.Name])
			}
			in.recorder.history.Breaks = append(in.recorder.history.Breaks, b)
		}
	}
	return nil
}
