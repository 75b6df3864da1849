package testbed

import (
	"bytes"
	"fmt"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/geminga-mq/geminga/testbed/internal/deployment"
)

// report is what Up prints once the deployment serves.
type report struct {
	options  Options
	regions  [][]deployment.Node
	restored bool
	startup  time.Duration
	arrivals []arrival // none if the proof failed
}

func (r report) print() {
	var out bytes.Buffer
	first, last := r.regions[0][0], r.regions[len(r.regions)-1][0]
	what, verb := fmt.Sprintf("%d regions", len(r.regions)), "Started"
	if len(r.regions) == 1 {
		what = "1 region"
	}
	if nodes := len(r.regions[0]); nodes > 1 {
		what += fmt.Sprintf(" of %d nodes", nodes)
	}
	if r.restored {
		verb = "Restarted"
	}
	fmt.Fprintf(&out, "%s %s in %.1f s. Data and logs are in %s.\n\n", verb, what, r.startup.Seconds(), r.options.Dir)

	table := tabwriter.NewWriter(&out, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "  REGION\tNODE\tCLIENTS\tADMIN")
	for _, nodes := range r.regions {
		for _, n := range nodes {
			fmt.Fprintf(table, "  %s\t%s\t%s\t%s\n", n.Region, n.Name, n.Pulsar, n.HTTP)
		}
	}
	_ = table.Flush() // into memory

	if len(r.arrivals) > 0 {
		var reads []string
		for _, a := range r.arrivals {
			reads = append(reads, fmt.Sprintf("in %s after %.1f ms", a.region, a.after.Seconds()*1000))
		}
		fmt.Fprintf(&out, "\nA message sent in %s was read %s.\n", first.Region, strings.Join(reads, " and "))
	}
	fmt.Fprintf(&out, `
Topics in public/global are copied to every region; those in public/default stay where they are.
In another terminal, publish in %[2]s and read in %[3]s:

  echo hello | %[1]s produce public/global/hello --url %[4]s
  %[1]s consume public/global/hello -s demo --count 1 --url %[5]s

The console is at %[4]s/console/
Press Ctrl-C to stop.
`, r.options.Command, first.Region, last.Region, first.HTTP, last.HTTP)
	_, _ = r.options.Output.Write(out.Bytes()) // a closed terminal is no reason to stop the nodes
}
