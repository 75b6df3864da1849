package main

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"math"
	"net/http"

	"github.com/spf13/cobra"

	"github.com/geminga-mq/geminga/cmd/geminga/internal/query"
	"github.com/geminga-mq/geminga/cmd/geminga/internal/tables"
)

const maxQuery = 1 << 20

func sqlCommand() *cobra.Command {
	var (
		s             nodeClient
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
			var results resultWriter = &tableResults{table: newColumns(out)}
			switch {
			case asJSON && asCSV:
				return usagef("give only one of --json and --csv")
			case asJSON:
				results = &jsonResults{out: out}
			case asCSV:
				results = csvResults{out}
			}
			// SQLite cannot be interrupted between two rows of a result. Its files have no names, so they end with the program.
			_, err = callWithTimeout(cmd.Context(), math.MaxInt64, func() (any, error) {
				if err := s.runQuery(cmd.Context(), text, littleEndian, results, cmd.ErrOrStderr()); err != nil {
					return nil, err
				}
				return nil, out.Flush()
			})
			return err
		},
	}
	s.registerAdmin(cmd)
	cmd.Flags().BoolVar(&asJSON, "json", false, "print a JSON array, with an object for each row")
	cmd.Flags().BoolVar(&asCSV, "csv", false, "print CSV")
	cmd.Flags().BoolVar(&littleEndian, "little-endian", false, "read INT16, INT32 and INT64 values as Pulsar's Go client writes them")
	return cmd
}

func queryArgument(cmd *cobra.Command, args []string) (string, error) {
	if len(args) != 1 {
		return "", usagef(`sql takes one query, in quotes, as in geminga sql 'SELECT * FROM "public/default/orders" LIMIT 5'`)
	}
	if args[0] != "-" {
		return args[0], nil
	}
	text, err := callWithTimeout(cmd.Context(), math.MaxInt64, func() ([]byte, error) { return io.ReadAll(io.LimitReader(cmd.InOrStdin(), maxQuery+1)) })
	if len(text) > maxQuery {
		return "", usagef("the query is longer than 1 MiB; shorten it")
	}
	return string(text), err
}

func (s *nodeClient) runQuery(ctx context.Context, text string, littleEndian bool, results resultWriter, notices io.Writer) error {
	// The query is checked first, so that a mistake in it costs no reading.
	q, err := query.Prepare(ctx, text, tables.Columns)
	if err != nil {
		return err
	}
	defer q.Close()
	if len(q.Tables()) > 0 {
		if err := s.probeAdmin(ctx); err != nil {
			return err
		}
	}
	progress := newProgress(notices)
	defer progress.end()
	region := tables.Region{
		Get: func(ctx context.Context, route string, result any) error {
			return s.callAdmin(ctx, http.MethodGet, route, result)
		},
		IsAbsent:     func(err error) bool { return refusedWith(err, http.StatusNotFound) },
		LittleEndian: littleEndian,
		Progress:     progress.show,
		Notice: func(text string) {
			progress.end()
			fmt.Fprintln(notices, printable(text))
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
	progress.end()
	if err := q.Run(ctx, results.begin, results.row); err != nil {
		return err
	}
	return results.end()
}
