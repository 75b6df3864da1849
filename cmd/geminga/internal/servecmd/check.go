package servecmd

import (
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/spf13/cobra"

	"github.com/geminga-mq/geminga/cmd/geminga/internal/cli"
	"github.com/geminga-mq/geminga/cmd/geminga/internal/node"
	"github.com/geminga-mq/geminga/internal/config"
)

// Check is handed the check of drills, since this package may not import the testbed.
func Check(checkDrill func(path string) (isDrill bool, err error)) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "check FILE",
		Short: "Validate a configuration or a drill, and start nothing",
		Long: `Validate a node's configuration or a drill. Nothing is started, written or dialled.

A configuration is read as serve would read it, with GEMINGA_* variables and these flags laid over it,
and so are the certificates and keys that it names. One that lists several nodes is checked for each.`,
		Example: `  geminga check configs/three-nodes.yaml
  geminga check --no-files node.yaml --set memoryBudget=4GiB
  geminga check my-drill.yaml`,
		Args: cobra.ArbitraryArgs,
	}
	flags := cmd.Flags()
	sets := registerSetFlag(cmd)
	flags.String("region", "", "the region's `name`")
	flags.String("node", "", "the node's `name`")
	flags.Bool("insecure", false, "allow listeners off loopback, although they lack authentication or TLS")
	noFiles := flags.Bool("no-files", false, "do not read the certificates and keys, as on a machine that lacks them")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if len(args) != 1 {
			return cli.Usagef("check takes one file; see `geminga check --help`")
		}
		if err := checkHasContent(args[0]); err != nil {
			return err
		}
		verdict := "drill"
		isDrill, err := checkDrill(args[0])
		switch {
		case err != nil:
			return err
		case isDrill && flags.NFlag() > 0:
			return cli.Usagef("%s is a drill, and the flags of check are for a configuration", args[0])
		case !isDrill:
			sources, err := sourcesOf(cmd, args[0], *sets)
			if err != nil {
				return err
			}
			verdict, err = checkConfiguration(sources, !*noFiles)
			if err != nil {
				return err
			}
		}
		_, err = fmt.Fprintf(cmd.OutOrStdout(), "%s is a valid %s.\n", cli.Printable(args[0]), verdict)
		return err
	}
	return cmd
}

// checkHasContent refuses what would pass for a configuration that sets nothing. A pipe would, since the file is read more than once.
func checkHasContent(path string) error {
	switch info, err := os.Stat(path); {
	case err != nil:
		return err
	case !info.Mode().IsRegular():
		return fmt.Errorf("%s is no regular file: save the text in one, and check that", path)
	case info.Size() == 0:
		return fmt.Errorf("%s is empty", path)
	}
	return nil
}

// checkConfiguration says what the settings are valid for.
func checkConfiguration(sources config.Sources, readFiles bool) (verdict string, err error) {
	cfg, err := config.Load(config.Default(), sources)
	verdict = fmt.Sprintf("configuration for %s of the region %s", cfg.Node, cfg.Region)
	if unnamed, ok := errors.AsType[config.UnnamedNodeError](err); ok {
		for _, name := range unnamed.Nodes {
			named := sources
			named.Flags = append([]config.Flag{{Name: "--node", Key: "node", Value: name}}, sources.Flags...)
			cfg, err = config.Load(config.Default(), named)
			if err != nil {
				return "", fmt.Errorf("for the node %s: %w", name, err)
			}
		}
		verdict = fmt.Sprintf("configuration for %s of the region %s", strings.Join(unnamed.Nodes, ", "), cfg.Region)
	} else if errors.Is(err, config.ErrNoRegion) {
		// A file that names other nodes or regions is meant for serve, and lacks its region by mistake.
		if alone, problem := config.Load(config.Standalone(), sources); len(alone.Nodes)+len(alone.Regions) == 0 {
			cfg, err = alone, problem
			verdict = "configuration for `geminga standalone`; `geminga serve` would also need a region"
		}
	}
	if err == nil && readFiles {
		err = node.CheckCredentials(cfg)
	}
	return verdict, err
}
