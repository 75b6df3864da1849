package testbedcmd

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/apache/pulsar-client-go/pulsar/log"
	"github.com/spf13/cobra"
	"golang.org/x/sync/errgroup"

	"github.com/geminga-mq/geminga/cmd/geminga/internal/cli"
	"github.com/geminga-mq/geminga/cmd/geminga/internal/nodeclient"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/testbed"
)

const (
	maxBenchTopics          = 10_000
	maxConcurrentBenchCalls = 16 // to the admin API at once
)

var benchRuns = []string{"publish", "consume", "end-to-end", "cross-region"}

type bench struct {
	node, remote          *nodeclient.Client
	run, namespace, toURL string
	topics                int
	asJSON                bool
	workload              testbed.Workload
}

func Bench() *cobra.Command {
	var b bench
	cmd := &cobra.Command{
		Use:   "bench " + strings.Join(benchRuns, "|"),
		Short: "Measure throughput and latency with the stock client",
		Long: `Put a load of random messages on a running deployment, and report rates and latencies.

  publish       from send to receipt
  consume       fill a backlog, then read and ack it
  end-to-end    publish and consume at once
  cross-region  the same, with the consumer in the region at --to-url

For latency, set --rate. Each message then has a time at which it is due, and its latency counts from
that time, so a stall is charged to every message that it held up.

It makes topics of its own and deletes them afterwards, which needs an admin of the tenant.`,
		Example: `  geminga bench publish
  geminga bench end-to-end --rate 10000 --duration 30s --json
  geminga bench cross-region --rate 1000 --to-url http://localhost:8081`,
		ValidArgs: benchRuns,
		RunE: func(cmd *cobra.Command, args []string) error {
			namespace, err := b.parse(cmd, args)
			if err != nil {
				return err
			}
			return b.execute(cmd.Context(), namespace, cmd.OutOrStdout())
		},
	}
	b.node = nodeclient.NewAdmin(cmd)
	flags := cmd.Flags()
	flags.StringVar(&b.namespace, "namespace", "", "the `TENANT/NAMESPACE` for its topics (default public/default, or public/global for cross-region)")
	flags.StringVar(&b.toURL, "to-url", "", "for cross-region, the http(s):// `address` of a node in the consumer's region")
	flags.IntVar(&b.topics, "topics", 1, "how many topics share the load")
	flags.IntVar(&b.workload.Size, "size", 1024, "`bytes` in each message")
	flags.Float64Var(&b.workload.Rate, "rate", 0, "`messages` a second, over all topics (default: as fast as possible)")
	flags.Var(cli.Duration(&b.workload.Duration, 10*time.Second), "duration", "how long to publish")
	flags.Int64VarP(&b.workload.Count, "count", "n", 0, "publish this many `messages`, in place of --duration")
	flags.Var(cli.Duration(&b.workload.WarmUp, time.Second), "warm-up", "how long to publish before measuring")
	flags.Var(cli.Duration(&b.workload.BatchDelay, 0), "batch-delay", "how long a batch may wait to fill; 0s turns batching off (default 10ms, or 1ms with --rate)")
	flags.Lookup("batch-delay").DefValue = ""
	flags.BoolVar(&b.workload.OneAtATime, "one-at-a-time", false, "wait for each receipt before the next message")
	flags.BoolVar(&b.asJSON, "json", false, "print the result as JSON")
	return cmd
}

func (b *bench) parse(cmd *cobra.Command, args []string) (namespace names.Namespace, err error) {
	if len(args) != 1 || !slices.Contains(benchRuns, args[0]) {
		return namespace, cli.Usagef("bench takes one of %s; see `geminga bench --help`", strings.Join(benchRuns, ", "))
	}
	b.run = args[0]
	given, w, remote := cmd.Flags().Changed, &b.workload, b.run == "cross-region"
	switch {
	case remote && b.toURL == "":
		return namespace, cli.Usagef("cross-region needs --to-url, the address of a node in another region")
	case !remote && given("to-url"):
		return namespace, cli.Usagef("--to-url goes with cross-region, not with %s", b.run)
	case given("count") && given("duration"):
		return namespace, cli.Usagef("--count and --duration contradict each other")
	case given("count") && w.Count < 1:
		return namespace, cli.Usagef("--count must be more than 0")
	case w.OneAtATime && w.BatchDelay > 0:
		return namespace, cli.Usagef("--one-at-a-time and --batch-delay contradict each other")
	case b.run == "consume" && (given("rate") || given("warm-up") || w.OneAtATime):
		return namespace, cli.Usagef("consume reads a backlog as fast as it can, so it takes no --rate, --warm-up or --one-at-a-time; try end-to-end")
	case b.topics < 1 || b.topics > maxBenchTopics:
		return namespace, cli.Usagef("--topics must be from 1 to %d", maxBenchTopics)
	}
	w.Backlog = b.run == "consume"
	w.Timeout = b.node.Timeout
	w.Progress = cmd.ErrOrStderr()
	if !given("batch-delay") && !w.OneAtATime {
		w.BatchDelay = 10 * time.Millisecond
		if w.Rate > 0 {
			w.BatchDelay = time.Millisecond
		}
		// The client runs a timer for each topic, and many short ones would take all its time.
		w.BatchDelay = max(w.BatchDelay, time.Duration(b.topics)*100*time.Microsecond)
	}
	usual := "public/default"
	if remote {
		usual = "public/global"
	}
	namespace, err = names.ParseNamespace(cmp.Or(b.namespace, usual))
	if err != nil {
		return namespace, cli.Usage(err)
	}
	b.remote = new(*b.node)
	b.remote.URL = b.toURL
	return namespace, w.Check()
}

func (b *bench) execute(ctx context.Context, namespace names.Namespace, out io.Writer) (err error) {
	prefix := "geminga-bench-" + strings.ToLower(rand.Text()[:8])
	routes := make([]string, b.topics)
	for i := range routes {
		local := fmt.Sprintf("%s-%d", prefix, i)
		b.workload.Topics = append(b.workload.Topics, "persistent://"+namespace.String()+"/"+local)
		routes[i] = "admin/v2/persistent/" + namespace.Path() + "/" + local
	}
	if err := b.node.Probe(ctx); err != nil {
		return err
	}
	if b.toURL != "" {
		if err := b.checkRemoteRegion(ctx, namespace); err != nil {
			return err
		}
	}

	made, err := callEach(ctx, b.node, http.MethodPut, routes, "", nil)
	defer func() {
		// This runs after an interrupt too. A delete reaches the other regions by itself.
		if _, left := callEach(context.WithoutCancel(ctx), b.node, http.MethodDelete, made, "?force=true", nil); left != nil {
			err = errors.Join(err, fmt.Errorf("the topics %s/%s-* may be left; delete them with --force: %w", namespace, prefix, left))
		}
	}()
	if ctx.Err() != nil {
		return cli.ErrInterrupted
	} else if err != nil {
		return fmt.Errorf("cannot create a topic in %s: %w", namespace, err)
	}
	result, err := b.measure(ctx, routes)
	if ctx.Err() != nil {
		err = cli.ErrInterrupted
	} else if err != nil {
		return err
	}
	return errors.Join(b.print(out, result, err == nil), err)
}

// checkRemoteRegion refuses a pair of addresses between which nothing would cross a link.
func (b *bench) checkRemoteRegion(ctx context.Context, namespace names.Namespace) error {
	if err := b.remote.Probe(ctx); err != nil {
		return fmt.Errorf("--to-url: %w", err)
	}
	// Not every role may ask.
	_, far, _ := b.remote.Regions(ctx)
	_, near, _ := b.node.Regions(ctx)
	switch far {
	case "":
		return nil
	case near:
		return cli.Usagef("--url and --to-url are both in %s; name a node of another region", far)
	default:
		return b.node.CheckRegions(ctx, namespace, []string{far})
	}
}

// callEach starts no more calls once one has failed or ctx has ended. It returns the routes whose call succeeded.
func callEach(ctx context.Context, s *nodeclient.Client, method string, routes []string, suffix string, body any) (done []string, err error) {
	group, going := errgroup.WithContext(ctx)
	group.SetLimit(maxConcurrentBenchCalls)
	done = make([]string, len(routes))
	for i := 0; i < len(routes) && going.Err() == nil; i++ {
		group.Go(func() error {
			// A call that was cut short could leave a topic that nobody knows of.
			err := s.Call(context.WithoutCancel(ctx), method, routes[i]+suffix, body)
			if err == nil {
				done[i] = routes[i]
			}
			return err
		})
	}
	err = group.Wait()
	return slices.DeleteFunc(done, func(route string) bool { return route == "" }), err
}

func (b *bench) measure(ctx context.Context, routes []string) (result testbed.Measurement, err error) {
	w := b.workload
	w.From, err = b.node.Connect(ctx, log.DefaultNopLogger())
	if err != nil {
		return result, err
	}
	defer nodeclient.Disconnect(w.From)
	if b.run == "publish" {
		// With no subscription, a long run would fill the disks and have other topics' messages evicted.
		nothing := map[string]int{"retentionTimeInMinutes": 0, "retentionSizeInMB": 0}
		if _, err := callEach(ctx, b.node, http.MethodPost, routes, "/retention?isGlobal=true", nothing); err != nil {
			return result, fmt.Errorf("cannot set the topics' retention: %w", err)
		}
	} else {
		consumers := b.node
		if b.toURL != "" {
			// The namespace may not let a consumer create its topic. If it is there already, so much the better.
			consumers = b.remote
			_, _ = callEach(ctx, consumers, http.MethodPut, routes, "", nil)
		}
		w.To, err = consumers.Connect(ctx, log.DefaultNopLogger())
		if err != nil {
			return result, err
		}
		defer nodeclient.Disconnect(w.To)
	}
	if result, err = testbed.Measure(ctx, w); err != nil {
		err = nodeclient.ExplainSend(err, w.Size)
	}
	return result, err
}

func (b *bench) print(out io.Writer, result testbed.Measurement, complete bool) error {
	w := b.workload
	if result == (testbed.Measurement{}) {
		return nil
	} else if b.asJSON {
		return cli.WriteJSON(out, struct {
			Run              string  `json:"run"`
			Complete         bool    `json:"complete"`
			Topics           int     `json:"topics"`
			Size             int     `json:"size"`
			Rate             float64 `json:"rate,omitempty"`
			BatchDelayMillis float64 `json:"batchDelayMillis"`
			OneAtATime       bool    `json:"oneAtATime,omitempty"`
			testbed.Measurement
		}{b.run, complete, b.topics, w.Size, w.Rate, float64(w.BatchDelay) / float64(time.Millisecond), w.OneAtATime, result})
	}
	table := tabwriter.NewWriter(out, 0, 0, 2, ' ', tabwriter.AlignRight)
	heading := "\tmessages\tseconds\tmsg/s\tMB/s\t"
	if !w.Backlog {
		heading += "p50 ms\tp90 ms\tp99 ms\tp99.9 ms\tmax ms\t"
	}
	fmt.Fprintln(table, heading)
	row := func(name string, f *testbed.Flow) {
		if f == nil {
			return
		}
		fmt.Fprintf(table, "%s\t%d\t%.2f\t%.0f\t%.1f\t", name, f.Messages, f.Seconds, f.MessagesPerSecond, f.MegabytesPerSecond)
		if l := f.LatencyMillis; l != nil {
			fmt.Fprintf(table, "%.2f\t%.2f\t%.2f\t%.2f\t%.2f\t", l.P50, l.P90, l.P99, l.P999, l.Max)
		}
		fmt.Fprintln(table)
	}
	row("published", result.Published)
	row("consumed", result.Consumed)
	return table.Flush()
}
