// Package testbedcmd has the commands that use the testbed: up, fault, drill and bench. No other package of commands
// may import the testbed, which can patch binaries, mount disks and corrupt files.
package testbedcmd

import (
	"context"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/geminga-mq/geminga/cmd/geminga/internal/cli"
	"github.com/geminga-mq/geminga/cmd/geminga/internal/nodeclient"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/version"
	"github.com/geminga-mq/geminga/testbed"
)

const defaultTestbedDir = "geminga-data/up"

func Up() *cobra.Command {
	var options testbed.Options
	cmd := &cobra.Command{
		Use:   "up",
		Short: "Run several regions on this machine",
		Long: `Run several regions on this machine, one process per node, until interrupted.

Topics in public/global are copied to every region; those in public/default are not. Run again
on the same folder, it brings back the same regions, nodes, ports and data. The addresses are
printed, and written to DIR/testbed.json.`,
		Example: `  geminga up
  geminga up --regions east,west --rtt 80ms
  geminga up --rtt 80ms --bandwidth 10Mbit
  geminga up --regions east --nodes 3
  geminga up --dir /tmp/trial --base-port 0`,
		Args: cli.NoArguments,
	}
	flags := cmd.Flags()
	regions := flags.String("regions", "us-west,eu-central,ap-south", "the regions' `names`")
	nodes := flags.Int("nodes", 1, "nodes in each region: 1, or 3 and more")
	flags.Var(cli.Duration(&options.RTT, 0), "rtt", "round trip to add to every link between regions")
	flags.StringVar(&options.Bandwidth, "bandwidth", "", "`rate` in each direction between two regions, such as 10Mbit (default no limit)")
	flags.StringVar(&options.Dir, "dir", defaultTestbedDir, "`folder` for configuration, logs and data")
	basePort := flags.Int("base-port", 6650, "the first node's Pulsar `port`, with HTTP 1430 above it; 0 picks free ports")
	cmd.RunE = func(cmd *cobra.Command, _ []string) (err error) {
		if cmd.Flags().Changed("regions") {
			options.Regions, err = cli.ParseRegions("--regions", *regions)
			if err != nil {
				return err
			}
		}
		if cmd.Flags().Changed("nodes") {
			options.Nodes = nodes
		}
		if cmd.Flags().Changed("base-port") {
			options.BasePort = basePort
		}
		if options.Dir == "" {
			return cli.Usagef("--dir is empty")
		}
		options.Binary, err = os.Executable()
		if err != nil {
			return err
		}
		options.Command = cli.CommandFor(options.Binary)
		options.Output = cmd.OutOrStdout()
		options.Warnings = cmd.ErrOrStderr()
		return testbed.Up(cmd.Context(), options)
	}
	return cmd
}

func Fault() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "fault VERB [TARGET...]",
		Short: "Inject a fault into a running `geminga up`",
		Long: `Inject a fault into a running "geminga up", and return once it is in effect.
A target is a node's name, or a region's for all its nodes.

  kill T      SIGKILL
  stop T      stop gracefully
  start T     start again, and wait until it serves; if it cannot without other nodes, say so
  pause T     SIGSTOP
  resume T    SIGCONT
  cut A B     nothing passes between A and B, and neither is told; clients still reach both
              (with --one-way, nothing passes from A to B)
  isolate T   cut T from everything but clients
  heal        undo every cut
  wipe T      empty a stopped node's data
  corrupt T   flip bytes in the messages that a stopped node stores`,
		Example: `  geminga fault cut us-west eu-central
  geminga fault heal
  geminga fault --dir /tmp/trial kill ap-south-1`,
	}
	dir := cmd.Flags().String("dir", defaultTestbedDir, "the `folder` of the deployment")
	oneWay := cmd.Flags().Bool("one-way", false, "cut only what flows from the first target to the second")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if len(args) == 0 {
			return cli.Usagef("fault needs a verb; see `geminga fault --help`")
		}
		verb := args[0]
		if *oneWay && verb != "cut" {
			return cli.Usagef("--one-way goes with cut, not with %s", verb)
		} else if *oneWay {
			verb = "cut-one-way"
		}
		remark, err := testbed.Fault(cmd.Context(), *dir, verb, args[1:]...)
		if remark != "" {
			fmt.Fprintln(cmd.OutOrStdout(), remark)
		}
		return err
	}
	return cmd
}

func Drill() *cobra.Command {
	options := testbed.DrillOptions{Version: version.String()}
	var rehearsal testbed.Rehearsal
	cmd := &cobra.Command{
		Use:   "drill NAME|all|FILE...",
		Short: "Inject faults under load, and check that nothing is lost",
		Long: `Start a deployment for each drill, run stock clients in every region, inject the drill's faults, undo
them, and judge what the clients saw. The exit code is 0 only if every check holds. A drill that needs
root or --previous and lacks it is reported as not run, which is an error unless it was only one of "all".

With --namespace, rehearse a planned failover and its undo on the running deployment at --url.
Canary clients do that in a namespace of their own, which is deleted afterwards. The given
namespace only lends its regions, and is put through a dry run. That needs a superuser.`,
		Example: `  geminga drill --list
  geminga drill region-loss --report drills
  geminga drill all --seed 1
  geminga drill upgrade --previous /usr/bin/geminga
  geminga drill ./my-drill.yaml
  geminga drill --url http://localhost:8080 --namespace public/global`,
	}
	s := nodeclient.NewAdmin(cmd)
	flags := cmd.Flags()
	list := flags.Bool("list", false, "list the built-in drills")
	flags.Uint64Var(&options.Seed, "seed", 0, "the `number` that decides what a drill leaves to chance (default: a new one)")
	flags.StringVar(&options.Report, "report", "", "`folder` for report.html, report.json and failed drills' logs")
	flags.StringVar(&options.Binary, "binary", "", "the `program` that the nodes run (default: this one)")
	flags.StringVar(&options.Previous, "previous", "", "the previous release's `program`, from which a drill upgrades")
	flags.StringVar(&rehearsal.Namespace, "namespace", "", "rehearse a failover of this `TENANT/NAMESPACE`")
	flags.StringVar(&rehearsal.From, "from", "", "the `region` that a rehearsal leaves (default: that of --url)")
	flags.StringVar(&rehearsal.To, "to", "", "the `region` that it moves to (default: the first other one)")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		binary, err := os.Executable()
		if err != nil {
			return err
		}
		if !cmd.Flags().Changed("seed") {
			options.Seed = rand.Uint64N(1_000_000)
		}
		words, remote := []string{cli.CommandFor(binary), "drill"}, []string(nil)
		cmd.Flags().Visit(func(flag *pflag.Flag) {
			if flag.Name == "binary" || flag.Name == "previous" {
				words = append(words, "--"+flag.Name, cli.ShellQuote(flag.Value.String()))
			} else if !slices.Contains([]string{"seed", "report", "list"}, flag.Name) {
				value := cli.ShellQuote(flag.Value.String())
				if flag.Name == "token" {
					value = "TOKEN" // the command ends up in the report
				} else if address, err := s.Address(); flag.Name == "url" && err == nil {
					value = address.String()
				}
				remote = append(remote, "--"+flag.Name, value)
			}
		})
		options.Output, options.Repeat = cmd.OutOrStdout(), func(drill string) string {
			if drill == "" {
				return strings.Join(slices.Concat(words, remote), " ")
			}
			return fmt.Sprintf("%s %s --seed %d", strings.Join(words, " "), cli.ShellQuote(drill), options.Seed)
		}
		switch {
		case *list:
			return testbed.ListDrills(cmd.OutOrStdout())
		case len(remote) > 0 && len(args) > 0:
			return cli.Usagef("%s is for a rehearsal, which takes no drill: a drill starts a deployment of its own", remote[0])
		case len(remote) > 0 && options.Binary+options.Previous != "":
			return cli.Usagef("a rehearsal starts no node, so it takes neither --binary nor --previous")
		case len(remote) > 0:
			return rehearse(cmd.Context(), s, options, rehearsal)
		case len(args) == 0:
			return cli.Usagef("drill needs a name, all or a file; see `geminga drill --list`")
		}
		return testbed.Drill(cmd.Context(), options, args...)
	}
	return cmd
}

func rehearse(ctx context.Context, s *nodeclient.Client, options testbed.DrillOptions, r testbed.Rehearsal) error {
	if r.Namespace == "" {
		return cli.Usagef("a rehearsal needs --namespace")
	}
	namespace, err := names.ParseNamespace(r.Namespace)
	if err != nil {
		return cli.Usage(err)
	}
	if err := s.Probe(ctx); err != nil {
		return err
	}
	address, _ := s.Address() // the probe has checked it
	r.URL = address.String()
	r.Namespace = namespace.Path()
	r.Send = s.Send
	if err := s.Apply(&r.Client); err != nil {
		return err
	}
	return testbed.Rehearse(ctx, options, r)
}
