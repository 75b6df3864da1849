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

// Drill returns `geminga drill`.
func Drill() *cobra.Command {
	var (
		s         nodeclient.Client
		options   = testbed.DrillOptions{Version: version.String()}
		rehearsal testbed.Rehearsal
		list      bool
	)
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
		RunE: func(cmd *cobra.Command, args []string) error {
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
			case list:
				return testbed.ListDrills(cmd.OutOrStdout())
			case len(remote) > 0 && len(args) > 0:
				return cli.Usagef("%s is for a rehearsal, which takes no drill: a drill starts a deployment of its own", remote[0])
			case len(remote) > 0 && options.Binary+options.Previous != "":
				return cli.Usagef("a rehearsal starts no node, so it takes neither --binary nor --previous")
			case len(remote) > 0:
				return rehearse(cmd.Context(), &s, options, rehearsal)
			case len(args) == 0:
				return cli.Usagef("drill needs a name, all or a file; see `geminga drill --list`")
			}
			return testbed.Drill(cmd.Context(), options, args...)
		},
	}
	s.RegisterAdmin(cmd)
	flags := cmd.Flags()
	flags.BoolVar(&list, "list", false, "list the built-in drills")
	flags.Uint64Var(&options.Seed, "seed", 0, "the `number` that decides what a drill leaves to chance (default: a new one)")
	flags.StringVar(&options.Report, "report", "", "`folder` for report.html, report.json and failed drills' logs")
	flags.StringVar(&options.Binary, "binary", "", "the `program` that the nodes run (default: this one)")
	flags.StringVar(&options.Previous, "previous", "", "the previous release's `program`, from which a drill upgrades")
	flags.StringVar(&rehearsal.Namespace, "namespace", "", "rehearse a failover of this `TENANT/NAMESPACE`")
	flags.StringVar(&rehearsal.From, "from", "", "the `region` that a rehearsal leaves (default: that of --url)")
	flags.StringVar(&rehearsal.To, "to", "", "the `region` that it moves to (default: the first other one)")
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
	if err := s.ProbeAdmin(ctx); err != nil {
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
