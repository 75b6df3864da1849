// Package servecmd has the commands that run a node: serve and standalone.
package servecmd

import (
	"cmp"
	"fmt"
	"log/slog"
	"os"
	"strconv"
	"strings"

	"github.com/coreos/go-systemd/v22/daemon"
	"github.com/spf13/cobra"

	"github.com/geminga-mq/geminga/cmd/geminga/internal/cli"
	"github.com/geminga-mq/geminga/cmd/geminga/internal/node"
	"github.com/geminga-mq/geminga/internal/config"
	"github.com/geminga-mq/geminga/internal/logs"
)

// settingFlags are the flags with which serve and standalone lay settings over a file.
type settingFlags struct {
	file string
	sets []string
}

// shortFlags pairs each flag that stands for one setting with its key.
var shortFlags = [][2]string{{"dir", "dataDir"}, {"region", "region"}, {"node", "node"}, {"insecure", "insecure"}, {"log-level", "log.level"}}

func (f *settingFlags) register(cmd *cobra.Command, defaultDir string) {
	flags := cmd.Flags()
	flags.StringVarP(&f.file, "config", "c", "", "YAML `file` of settings")
	flags.StringArrayVar(&f.sets, "set", nil, "any setting, as `key=value`; may be repeated")
	flags.String("dir", defaultDir, "data `folder`")
	flags.Bool("insecure", false, "allow listeners off loopback, although they lack authentication or TLS")
	flags.String("log-level", "info", "`level`: debug, info, warn or error")
}

func (f *settingFlags) sources(cmd *cobra.Command) (config.Sources, error) {
	sources := config.Sources{File: f.file, Environment: os.Environ()}
	for _, set := range f.sets {
		key, value, ok := strings.Cut(set, "=")
		if !ok {
			return sources, cli.Usagef("--set takes key=value, not %q", set)
		}
		sources.Flags = append(sources.Flags, config.Flag{Name: "--set", Key: key, Value: value})
	}
	for _, pair := range shortFlags {
		if flag := cmd.Flags().Lookup(pair[0]); flag != nil && flag.Changed {
			sources.Flags = append(sources.Flags, config.Flag{Name: "--" + flag.Name, Key: pair[1], Value: flag.Value.String()})
		}
	}
	return sources, nil
}

// loadConfig tells a wrong flag, which is wrong usage, from a wrong file or variable.
func loadConfig(base config.Config, sources config.Sources) (config.Config, error) {
	cfg, err := config.Load(base, sources)
	for _, flag := range sources.Flags {
		if err != nil && strings.HasPrefix(err.Error(), flag.Name+":") {
			return cfg, cli.Usage(err)
		}
	}
	return cfg, err
}

// Serve returns `geminga serve`.
func Serve() *cobra.Command {
	var settings settingFlags
	cmd := &cobra.Command{
		Use:   "serve --config FILE",
		Short: "Run one node of a deployment",
		Long: `Run one node of a deployment, until interrupted.

Settings come from the file, then from GEMINGA_* variables, then from flags.`,
		Example: `  geminga serve --config configs/three-regions/us-west.yaml
  geminga serve --config configs/three-nodes.yaml --node us-west-2 --dir /var/lib/geminga
  GEMINGA_LOG_FORMAT=json geminga serve --config node.yaml --set storage.cacheSize=1GiB`,
		Args: cli.NoArguments,
		RunE: func(cmd *cobra.Command, _ []string) error {
			sources, err := settings.sources(cmd)
			if err != nil {
				return err
			}
			if sources.File == "" && len(sources.Flags) == 0 && os.Getenv("GEMINGA_REGION") == "" {
				return cli.Usagef("serve needs --config FILE; `geminga standalone` runs a node without one")
			}
			cfg, err := loadConfig(config.Default(), sources)
			if err != nil {
				return err
			}
			return runNode(cmd, cfg)
		},
	}
	settings.register(cmd, "")
	cmd.Flags().String("region", "", "the region's `name`")
	cmd.Flags().String("node", "", "the node's `name`")
	return cmd
}

// Standalone returns `geminga standalone`.
func Standalone() *cobra.Command {
	var (
		settings             settingFlags
		pulsarPort, httpPort int
	)
	base := config.Standalone()
	cmd := &cobra.Command{
		Use:   "standalone",
		Short: "Run a single node",
		Long: `Run a single node, in the region "standalone" with the namespaces public/default and sample/standalone/ns1,
until interrupted.`,
		Example: `  geminga standalone
  geminga standalone --dir /tmp/trial --pulsar-port 0 --http-port 0`,
		Args: cli.NoArguments,
		RunE: func(cmd *cobra.Command, _ []string) error {
			sources, err := settings.sources(cmd)
			if err != nil {
				return err
			}
			for _, listener := range []struct {
				name string
				port int
			}{{"pulsar", pulsarPort}, {"http", httpPort}} {
				if flag := listener.name + "-port"; cmd.Flags().Changed(flag) {
					sources.Flags = append(sources.Flags, config.Flag{Name: "--" + flag, Key: "listen." + listener.name, Value: strconv.Itoa(listener.port), Port: true})
				}
			}
			cfg, err := loadConfig(base, sources)
			if err != nil {
				return err
			}
			return runNode(cmd, cfg)
		},
	}
	settings.register(cmd, base.DataDir)
	cmd.Flags().IntVar(&pulsarPort, "pulsar-port", 6650, "`port` for clients; 0 picks a free one")
	cmd.Flags().IntVar(&httpPort, "http-port", 8080, "`port` for the admin API and metrics; 0 picks a free one")
	return cmd
}

func runNode(cmd *cobra.Command, cfg config.Config) error {
	var level slog.Level
	_ = level.UnmarshalText([]byte(cfg.Log.Level)) // checked when loaded
	logger, flush := logs.New(cmd.ErrOrStderr(), level, cfg.Log.Format == "json")
	logs.Capture(logger)
	err := serveNode(cmd, cfg, logger)
	flush()
	if err != nil && cfg.Log.Format == "json" {
		logger.Error("the node has failed", "error", err)
		return cli.ErrLogged
	}
	return err
}

func serveNode(cmd *cobra.Command, cfg config.Config, logger *slog.Logger) error {
	ctx := cmd.Context()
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
	for ready := n.Ready(); err == nil && ctx.Err() == nil; {
		select {
		case <-ready:
			notifySystemd(daemon.SdNotifyReady, logger)
			ready = nil
		case <-ctx.Done():
		case err = <-n.Failed():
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
