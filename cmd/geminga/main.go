// Geminga is a geo-replicated message broker that speaks Apache Pulsar's protocol.
//
// This package only lists the commands. Each family of them has a package in internal, whose name ends in "cmd". They
// share the packages cli, for the terminal, and nodeclient, for calling a node.
//
// A command returns its error, and execute prints it as one line. The exit code is 2 for a fault in the command line,
// and 1 for any other error.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/spf13/cobra"

	"github.com/geminga-mq/geminga/cmd/geminga/internal/admincmd"
	"github.com/geminga-mq/geminga/cmd/geminga/internal/cli"
	"github.com/geminga-mq/geminga/cmd/geminga/internal/ledgerscmd"
	"github.com/geminga-mq/geminga/cmd/geminga/internal/messagecmd"
	"github.com/geminga-mq/geminga/cmd/geminga/internal/regioncmd"
	"github.com/geminga-mq/geminga/cmd/geminga/internal/securitycmd"
	"github.com/geminga-mq/geminga/cmd/geminga/internal/servecmd"
	"github.com/geminga-mq/geminga/cmd/geminga/internal/sqlcmd"
	"github.com/geminga-mq/geminga/cmd/geminga/internal/testbedcmd"
	"github.com/geminga-mq/geminga/internal/version"
	"github.com/geminga-mq/geminga/testbed"
)

const (
	exitFailed = 1
	exitUsage  = 2
)

func main() {
	os.Exit(execute(cli.UntilInterrupted(), rootCommand()))
}

func rootCommand() *cobra.Command {
	root := cli.Group(&cobra.Command{
		Use:   "geminga",
		Short: "A geo-replicated message broker that speaks Apache Pulsar's protocol",
		Example: `  geminga up
  echo hello | geminga produce public/global/hello
  geminga consume public/global/hello -s demo --url http://localhost:8082`,
		Version: version.String(),
		Args:    cli.RefuseUnknownCommand,

		SilenceErrors:              true,
		SilenceUsage:               true,
		SuggestionsMinimumDistance: 2,
	})
	root.SetVersionTemplate("geminga {{.Version}}\n")
	root.SetFlagErrorFunc(func(cmd *cobra.Command, err error) error {
		return cli.Usagef("%w; see `%s --help`", err, cmd.CommandPath())
	})
	root.AddCommand(
		testbedcmd.Up(), servecmd.Standalone(), servecmd.Serve(), servecmd.Check(testbed.CheckDrill),
		securitycmd.Init(), securitycmd.Certs(), securitycmd.Tokens(),
		messagecmd.Produce(), messagecmd.Consume(), admincmd.Command(),
		regioncmd.Status(), regioncmd.Retire(), regioncmd.Drain(), regioncmd.Failover(),
		testbedcmd.Fault(), testbedcmd.Drill(), testbedcmd.Bench(),
		versionCommand(), ledgerscmd.Command(), regioncmd.Upgrade(), sqlcmd.Command(),
	)
	root.InitDefaultHelpCmd()
	help, _, _ := root.Find([]string{"help"})
	help.Args = func(_ *cobra.Command, args []string) error {
		if found, _, _ := root.Find(args); found != root {
			return nil
		}
		return cli.RefuseUnknownCommand(root, args)
	}
	return root
}

// execute runs a command, reports its error as one line, and returns the exit code.
func execute(ctx context.Context, root *cobra.Command) int {
	err := root.ExecuteContext(ctx)
	if err == nil {
		return 0
	}
	if errors.Is(err, cli.ErrLogged) {
		return exitFailed
	}
	fmt.Fprintln(root.ErrOrStderr(), "geminga:", cli.Printable(strings.ReplaceAll(strings.TrimSpace(err.Error()), "\n", "; ")))
	if cli.IsUsage(err) || errors.Is(err, testbed.ErrUsage) {
		return exitUsage
	}
	return exitFailed
}

func versionCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "version",
		Short: "Print the version",
		Args:  cli.NoArguments,
		RunE: func(cmd *cobra.Command, _ []string) error {
			_, err := fmt.Fprintln(cmd.OutOrStdout(), "geminga", version.String())
			return err
		},
	}
}
