package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/spf13/cobra"

	"github.com/geminga-mq/geminga/internal/version"
	"github.com/geminga-mq/geminga/testbed"
)

const (
	exitFailed = 1
	exitUsage  = 2
)

func main() {
	os.Exit(execute(untilInterrupted(), rootCommand()))
}

func rootCommand() *cobra.Command {
	root := &cobra.Command{
		Use:   "geminga",
		Short: "A geo-replicated message broker that speaks Apache Pulsar's protocol",
		Example: `  geminga up
  echo hello | geminga produce public/global/hello
  geminga consume public/global/hello -s demo --url http://localhost:8082`,
		Version: version.String(),
		Args:    refuseUnknownCommand,
		RunE:    func(cmd *cobra.Command, _ []string) error { return cmd.Help() },

		SilenceErrors:              true,
		SilenceUsage:               true,
		SuggestionsMinimumDistance: 2,
	}
	root.SetVersionTemplate("geminga {{.Version}}\n")
	root.SetFlagErrorFunc(func(cmd *cobra.Command, err error) error {
		return usagef("%w; see `%s --help`", err, cmd.CommandPath())
	})
	root.AddCommand(upCommand(), standaloneCommand(), serveCommand(), initCommand(), certsCommand(), tokensCommand())
	root.AddCommand(produceCommand(), consumeCommand(), adminCommand(), statusCommand(), retireCommand(), drainCommand(), failoverCommand(), faultCommand(), drillCommand(), benchCommand(), versionCommand())
	root.AddCommand(ledgersCommand(), upgradeCommand(), sqlCommand())
	root.InitDefaultHelpCmd()
	help, _, _ := root.Find([]string{"help"})
	help.Args = func(_ *cobra.Command, args []string) error {
		if found, _, _ := root.Find(args); found != root {
			return nil
		}
		return refuseUnknownCommand(root, args)
	}
	return root
}

// execute runs a command, reports its error as one line, and returns the exit code.
func execute(ctx context.Context, root *cobra.Command) int {
	err := root.ExecuteContext(ctx)
	if err == nil {
		return 0
	}
	if errors.Is(err, errLogged) {
		return exitFailed
	}
	fmt.Fprintln(root.ErrOrStderr(), "geminga:", printable(strings.ReplaceAll(strings.TrimSpace(err.Error()), "\n", "; ")))
	if errors.As(err, new(usageError)) || errors.Is(err, testbed.ErrUsage) {
		return exitUsage
	}
	return exitFailed
}

// errLogged ends a command that has told of its failure in its own log.
var errLogged = errors.New("see the log")

// usageError is a fault in the command line itself.
type usageError struct{ error }

func usagef(format string, args ...any) error { return usageError{fmt.Errorf(format, args...)} }

func refuseUnknownCommand(root *cobra.Command, args []string) error {
	if len(args) == 0 {
		return nil
	}
	if near := root.SuggestionsFor(args[0]); len(near) > 0 {
		return usagef("there is no command %q; the nearest is %q", args[0], near[0])
	}
	return usagef("there is no command %q; see `geminga --help`", args[0])
}

func noArguments(cmd *cobra.Command, args []string) error {
	if len(args) > 0 {
		return usagef("%s takes only flags, not %q; see `%s --help`", cmd.Name(), args[0], cmd.CommandPath())
	}
	return nil
}

func versionCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "version",
		Short: "Print the version",
		Args:  noArguments,
		RunE: func(cmd *cobra.Command, _ []string) error {
			_, err := fmt.Fprintln(cmd.OutOrStdout(), "geminga", version.String())
			return err
		},
	}
}
