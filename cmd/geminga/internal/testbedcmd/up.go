// Package testbedcmd has the commands that use the testbed: up, fault, drill and bench. No other package of commands
// may import the testbed, which can patch binaries, mount disks and corrupt files.
package testbedcmd

import (
	"fmt"
	"os"
	"time"

	"github.com/spf13/cobra"

	"github.com/geminga-mq/geminga/cmd/geminga/internal/cli"
	"github.com/geminga-mq/geminga/internal/config"
	"github.com/geminga-mq/geminga/testbed"
)

const defaultTestbedDir = "geminga-data/up"

// Up returns `geminga up`.
func Up() *cobra.Command {
	var (
		options         testbed.Options
		regions         string
		nodes, basePort int
		rtt             config.Duration
	)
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
		RunE: func(cmd *cobra.Command, _ []string) (err error) {
			if cmd.Flags().Changed("regions") {
				options.Regions, err = cli.ParseRegions("--regions", regions)
				if err != nil {
					return err
				}
			}
			if cmd.Flags().Changed("nodes") {
				options.Nodes = &nodes
			}
			if cmd.Flags().Changed("base-port") {
				options.BasePort = &basePort
			}
			if options.Dir == "" {
				return cli.Usagef("--dir is empty")
			}
			options.Binary, err = os.Executable()
			if err != nil {
				return err
			}
			options.Command = cli.CommandFor(options.Binary)
			options.RTT = time.Duration(rtt)
			options.Output = cmd.OutOrStdout()
			options.Warnings = cmd.ErrOrStderr()
			return testbed.Up(cmd.Context(), options)
		},
	}
	flags := cmd.Flags()
	flags.StringVar(&regions, "regions", "us-west,eu-central,ap-south", "the regions' `names`")
	flags.IntVar(&nodes, "nodes", 1, "nodes in each region: 1, or 3 and more")
	flags.Var(&rtt, "rtt", "round trip to add to every link between regions")
	flags.StringVar(&options.Bandwidth, "bandwidth", "", "`rate` in each direction between two regions, such as 10Mbit (default no limit)")
	flags.StringVar(&options.Dir, "dir", defaultTestbedDir, "`folder` for configuration, logs and data")
	flags.IntVar(&basePort, "base-port", 6650, "the first node's Pulsar `port`, with HTTP 1430 above it; 0 picks free ports")
	return cmd
}

// Fault returns `geminga fault`.
func Fault() *cobra.Command {
	var (
		dir    string
		oneWay bool
	)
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
		RunE: func(cmd *cobra.Command, args []string) error {
			if len(args) == 0 {
				return cli.Usagef("fault needs a verb; see `geminga fault --help`")
			}
			verb := args[0]
			if oneWay && verb != "cut" {
				return cli.Usagef("--one-way goes with cut, not with %s", verb)
			} else if oneWay {
				verb = "cut-one-way"
			}
			remark, err := testbed.Fault(cmd.Context(), dir, verb, args[1:]...)
			if remark != "" {
				fmt.Fprintln(cmd.OutOrStdout(), remark)
			}
			return err
		},
	}
	cmd.Flags().StringVar(&dir, "dir", defaultTestbedDir, "the `folder` of the deployment")
	cmd.Flags().BoolVar(&oneWay, "one-way", false, "cut only what flows from the first target to the second")
	return cmd
}
