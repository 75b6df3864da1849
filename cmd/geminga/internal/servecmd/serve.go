// Package servecmd has the commands that run a node, serve and standalone, and check, which only reads its settings.
package servecmd

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"os"
	"slices"
	"strings"

	"github.com/coreos/go-systemd/v22/daemon"
	"github.com/spf13/cobra"

	"github.com/geminga-mq/geminga/cmd/geminga/internal/cli"
	"github.com/geminga-mq/geminga/cmd/geminga/internal/node"
	"github.com/geminga-mq/geminga/internal/config"
	"github.com/geminga-mq/geminga/internal/logs"
)

// shortFlags are the flags that stand for one setting.
var shortFlags = []config.Flag{
	{Name: "--dir", Key: "dataDir"}, {Name: "--region", Key: "region"}, {Name: "--node", Key: "node"},
	{Name: "--insecure", Key: "insecure"}, {Name: "--log-level", Key: "log.level"},
	{Name: "--pulsar-port", Key: "listen.pulsar", Port: true}, {Name: "--http-port", Key: "listen.http", Port: true},
}

func registerSetFlag(cmd *cobra.Command) *[]string {
	return cmd.Flags().StringArray("set", nil, "any setting, as `key=value`; may be repeated")
}

// sourcesOf gathers the settings of a command line.
func sourcesOf(cmd *cobra.Command, file string, sets []string) (config.Sources, error) {
	sources := config.Sources{File: file, Environment: os.Environ()}
	for _, set := range sets {
		key, value, ok := strings.Cut(set, "=")
		if !ok {
			return sources, cli.Usagef("--set takes key=value, not %q", set)
		}
		sources.Flags = append(sources.Flags, config.Flag{Name: "--set", Key: key, Value: value})
	}
	for _, short := range shortFlags {
		if flag := cmd.Flags().Lookup(strings.TrimPrefix(short.Name, "--")); flag != nil && flag.Changed {
			short.Value = flag.Value.String()
			sources.Flags = append(sources.Flags, short)
		}
	}
	return sources, nil
}

// nodeCommand has a command run a node, whose settings are laid over base.
func nodeCommand(base config.Config, cmd *cobra.Command) *cobra.Command {
	flags := cmd.Flags()
	file := flags.StringP("config", "c", "", "YAML `file` of settings")
	sets := registerSetFlag(cmd)
	flags.String("dir", base.DataDir, "data `folder`")
	flags.Bool("insecure", false, "allow listeners off loopback, although they lack authentication or TLS")
	flags.String("log-level", "info", "`level`: debug, info, warn or error")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		sources, err := sourcesOf(cmd, *file, *sets)
		if err != nil {
			return err
		}
		if base.Region == "" && *file == "" && len(sources.Flags) == 0 && os.Getenv("GEMINGA_REGION") == "" {
			return cli.Usagef("serve needs --config FILE; `geminga standalone` runs a node without one")
		}
		return runNode(cmd, base, sources)
	}
	return cmd
}

func Serve() *cobra.Command {
	cmd := nodeCommand(config.Default(), &cobra.Command{
		Use:   "serve --config FILE",
		Short: "Run one node of a deployment",
		Long: `Run one node of a deployment, until interrupted.

Settings come from the file, then from GEMINGA_* variables, then from flags.`,
		Example: `  geminga serve --config configs/three-regions/us-west.yaml
  geminga serve --config configs/three-nodes.yaml --node us-west-2 --dir /var/lib/geminga
  GEMINGA_LOG_FORMAT=json geminga serve --config node.yaml --set storage.cacheSize=1GiB`,
		Args: cli.NoArguments,
	})
	cmd.Flags().String("region", "", "the region's `name`")
	cmd.Flags().String("node", "", "the node's `name`")
	return cmd
}

func Standalone() *cobra.Command {
	cmd := nodeCommand(config.Standalone(), &cobra.Command{
		Use:   "standalone",
		Short: "Run a single node",
		Long: `Run a single node, in the region "standalone" with the namespaces public/default and sample/standalone/ns1,
until interrupted.`,
		Example: `  geminga standalone
  geminga standalone --dir /tmp/trial --pulsar-port 0 --http-port 0`,
		Args: cli.NoArguments,
	})
	cmd.Flags().Int("pulsar-port", 6650, "`port` for clients; 0 picks a free one")
	cmd.Flags().Int("http-port", 8080, "`port` for the admin API and metrics; 0 picks a free one")
	return cmd
}

func runNode(cmd *cobra.Command, base config.Config, sources config.Sources) error {
	cfg, err := config.Load(base, sources)
	if err != nil {
		// A wrong flag is wrong usage, and a wrong file or variable is not.
		if slices.ContainsFunc(sources.Flags, func(flag config.Flag) bool { return strings.HasPrefix(err.Error(), flag.Name+":") }) {
			return cli.Usage(err)
		}
		return err
	}
	var level slog.Level
	_ = level.UnmarshalText([]byte(cfg.Log.Level)) // checked when loaded
	logger, flush := logs.New(cmd.ErrOrStderr(), level, cfg.Log.Format == "json")
	logs.Capture(logger)
	err = serveNode(cmd, cfg, logger)
	flush()
	if err != nil && cfg.Log.Format == "json" {
		logger.Error("the node has failed", "error", err)
		return cli.ErrLogged
	}
	return err
}

func serveNode(cmd *cobra.Command, cfg config.Config, logger *slog.Logger) error {
	ctx, stop := context.WithCancel(cmd.Context())
	defer stop()
	n, err := node.Start(ctx, cfg, logger)
	if err != nil {
		if ctx.Err() != nil {
			return nil
		}
		return err
	}
	if cfg.Log.Format == "text" { // a collector of JSON lines may read both streams
		addresses := "the admin API at " + strings.Join(n.HTTPURLs(), " or ")
		if len(n.PulsarURLs()) > 0 {
			addresses = "clients at " + strings.Join(n.PulsarURLs(), " or ") + " and " + addresses
		}
		fmt.Fprintln(cmd.OutOrStdout(), cfg.Node, "serves", addresses)
	} else {
		logger.Info("the node serves", "region", cfg.Region, "node", cfg.Node, "pulsar", n.PulsarURLs(), "http", n.HTTPURLs())
	}
	for ready := n.Ready; err == nil && ctx.Err() == nil; {
		select {
		case <-ready:
			notifySystemd(daemon.SdNotifyReady, logger)
			ready = nil
		case <-ctx.Done():
		case <-n.StopAsked:
			stop()
		case err = <-n.Failed:
		}
	}
	notifySystemd(daemon.SdNotifyStopping, logger)
	return cmp.Or(err, n.Close())
}

// notifySystemd does nothing unless the node is a service of Type=notify.
func notifySystemd(state string, logger *slog.Logger) {
	if _, err := daemon.SdNotify(false, state); err != nil {
		logger.Warn("cannot tell systemd the node's state", "state", state, "error", err)
	}
}
