// Package sqlcmd is `geminga sql`. It fills the tables of a query from a region, and prints the result.
package sqlcmd

import (
	"bufio"
	"context"
	"fmt"
	"io"

	"github.com/spf13/cobra"

	"github.com/geminga-mq/geminga/cmd/geminga/internal/cli"
	"github.com/geminga-mq/geminga/cmd/geminga/internal/nodeclient"
	"github.com/geminga-mq/geminga/cmd/geminga/internal/query"
	"github.com/geminga-mq/geminga/cmd/geminga/internal/tables"
)

const maxQuery = 1 << 20

// Command returns `geminga sql`.
func Command() *cobra.Command {
	var (
		s             nodeclient.Client
		asJSON, asCSV bool
		littleEndian  bool
	)
	cmd := &cobra.Command{
		Use:   "sql QUERY",
		Short: "Query topics with SQL",
		Long: `Run one SELECT, in SQLite's dialect, over what topics hold when it starts. It changes nothing on the server.
A QUERY of - is read from standard input. The tables are:

  "tenant/namespace/topic"            id, time, key, origin, properties, value, partition, producer, event_time, schema_version, error
  "tenant/namespace/__change_events"  id, time, changed_by, region, topic, scope, policy, action, value
  __admin_changes                     time, changed_by, region, tenant, namespace, policy, action, value`,
		Example: `  geminga sql 'SELECT origin, count(*) FROM "public/global/orders" GROUP BY origin'
  geminga sql --csv 'SELECT time, changed_by, region, topic, policy, value FROM "acme/shop/__change_events"'`,
		RunE: func(cmd *cobra.Command, args []string) error {
			text, err := queryArgument(cmd, args)
			if err != nil {
				return err
			}
			out := bufio.NewWriter(cmd.OutOrStdout())
			var results resultWriter = &tableResults{table: cli.NewColumns(out)}
			switch {
			case asJSON && asCSV:
				return cli.Usagef("give only one of --json and --csv")
			case asJSON:
				results = &jsonResults{out: out}
			case asCSV:
				results = csvResults{out}
			}
			// SQLite cannot be interrupted between two rows of a result. Its files have no names, so they end with the program.
			_, err = cli.Await(cmd.Context(), func() (any, error) {
				if err := runQuery(cmd.Context(), &s, text, littleEndian, results, cmd.ErrOrStderr()); err != nil {
					return nil, err
				}
				return nil, out.Flush()
			})
			return err
		},
	}
	s.RegisterAdmin(cmd)
	cmd.Flags().BoolVar(&asJSON, "json", false, "print a JSON array, with an object for each row")
	cmd.Flags().BoolVar(&asCSV, "csv", false, "print CSV")
	cmd.Flags().BoolVar(&littleEndian, "little-endian", false, "read INT16, INT32 and INT64 values as Pulsar's Go client writes them")
	return cmd
}

func queryArgument(cmd *cobra.Command, args []string) (string, error) {
	if len(args) != 1 {
		return "", cli.Usagef(`sql takes one query, in quotes, as in geminga sql 'SELECT * FROM "public/default/orders" LIMIT 5'`)
	}
	if args[0] != "-" {
		return args[0], nil
	}
	text, err := cli.Await(cmd.Context(), func() ([]byte, error) { return io.ReadAll(io.LimitReader(cmd.InOrStdin(), maxQuery+1)) })
	if len(text) > maxQuery {
		return "", cli.Usagef("the query is longer than 1 MiB; shorten it")
	}
	return string(text), err
}

func runQuery(ctx context.Context, s *nodeclient.Client, text string, littleEndian bool, results resultWriter, notices io.Writer) error {
	// The query is checked first, so that a mistake in it costs no reading.
	q, err := query.Prepare(ctx, text, tables.Columns)
	if err != nil {
		return err
	}
	defer q.Close()
	if len(q.Tables()) > 0 {
		if err := s.ProbeAdmin(ctx); err != nil {
			return err
		}
	}
	progress := cli.NewProgress(notices)
	defer progress.End()
	region := tables.Region{
		Node:         s,
		LittleEndian: littleEndian,
		Progress:     progress.Show,
		Notice: func(text string) {
			progress.End()
			fmt.Fprintln(notices, cli.Printable(text))
		},
	}
	// Every table's end is fixed before any is read.
	readers := make([]tables.Reader, len(q.Tables()))
	for i, name := range q.Tables() {
		readers[i], err = region.Open(ctx, name)
		if err != nil {
			return fmt.Errorf("table %q: %w", name, err)
		}
	}
	for i, name := range q.Tables() {
		if err := q.Fill(ctx, name, readers[i]); err != nil {
			return err
		}
	}
	progress.End()
	if err := q.Run(ctx, results.begin, results.row); err != nil {
		return err
	}
	return results.end()
}
