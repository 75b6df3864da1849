// Package sqlcmd is `geminga sql`. It fills the tables of a query from a region, and prints the result.
package sqlcmd

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"math"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/geminga-mq/geminga/cmd/geminga/internal/cli"
	"github.com/geminga-mq/geminga/cmd/geminga/internal/nodeclient"
	"github.com/geminga-mq/geminga/cmd/geminga/internal/query"
	"github.com/geminga-mq/geminga/cmd/geminga/internal/tables"
)

const maxQuery = 1 << 20

func Command() *cobra.Command {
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
	}
	s := nodeclient.NewAdmin(cmd)
	asJSON := cmd.Flags().Bool("json", false, "print a JSON array, with an object for each row")
	asCSV := cmd.Flags().Bool("csv", false, "print CSV")
	littleEndian := cmd.Flags().Bool("little-endian", false, "read INT16, INT32 and INT64 values as Pulsar's Go client writes them")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		text, err := queryArgument(cmd, args)
		if err != nil {
			return err
		}
		out := bufio.NewWriter(cmd.OutOrStdout())
		var results resultWriter = &tableResults{table: cli.NewColumns(out)}
		switch {
		case *asJSON && *asCSV:
			return cli.Usagef("give only one of --json and --csv")
		case *asJSON:
			results = &jsonResults{out: out}
		case *asCSV:
			results = csvResults{out}
		}
		// SQLite cannot be interrupted between two rows of a result. Its files have no names, so they end with the program.
		_, err = cli.Await(cmd.Context(), func() (any, error) {
			if err := runQuery(cmd.Context(), s, text, *littleEndian, results, cli.IsTerminal(cmd.OutOrStdout()), cmd.ErrOrStderr()); err != nil {
				return nil, err
			}
			return nil, out.Flush()
		})
		return err
	}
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

func runQuery(ctx context.Context, s *nodeclient.Client, text string, littleEndian bool, results resultWriter, toTerminal bool, notices io.Writer) error {
	// The query is checked first, so that a mistake in it costs no reading.
	q, err := query.Prepare(ctx, text, tables.Columns)
	if err != nil {
		return err
	}
	defer q.Close()
	if len(q.Tables) > 0 {
		if err := s.Probe(ctx); err != nil {
			return err
		}
	}
	progress := cli.NewProgress(notices)
	defer progress.End()
	region := tables.Region{Node: s, LittleEndian: littleEndian, Progress: progress}
	// Every table's end is fixed before any is read.
	readers := make([]tables.Reader, len(q.Tables))
	for i, name := range q.Tables {
		readers[i], err = region.Open(ctx, name)
		if err != nil {
			return fmt.Errorf("table %q: %w", name, err)
		}
	}
	for i, name := range q.Tables {
		if err := q.Fill(ctx, name, readers[i]); err != nil {
			return err
		}
	}
	progress.End()
	err = q.Run(ctx, results.begin, func(cells []any) error {
		if toTerminal {
			progress.Stop() // the table may still be being read
		}
		progress.End()
		return results.row(cells)
	})
	if err != nil {
		return err
	}
	progress.End()
	return results.end()
}

// resultWriter prints the result of a query. A cell is nil, an int64, a float64, a string or a []byte.
type resultWriter interface {
	begin(names []any) error
	row(cells []any) error
	end() error
}

// cellText writes bytes as SQL does.
func cellText(cell any) string {
	switch cell := cell.(type) {
	case nil:
		return "NULL"
	case []byte:
		return fmt.Sprintf("x'%x'", cell)
	case float64:
		if size := math.Abs(cell); size >= 1e-6 && size < 1e21 {
			return strconv.FormatFloat(cell, 'f', -1, 64)
		}
	}
	return fmt.Sprint(cell)
}

// Rows are lined up in blocks, so that a result need not fit in memory.
const alignedRows, alignedBytes = 1000, 4 << 20

type tableResults struct {
	table       cli.Columns
	rows, bytes int
}

func (t *tableResults) begin(names []any) error { return t.row(names) }
func (t *tableResults) end() error              { return t.table.Flush() }

func (t *tableResults) row(cells []any) error {
	texts := make([]any, len(cells))
	for i, cell := range cells {
		text := cellText(cell)
		texts[i] = text
		t.bytes += len(text)
	}
	t.table.Add(texts...)
	t.rows++
	if t.rows <= alignedRows && t.bytes < alignedBytes {
		return nil
	}
	t.rows, t.bytes = 0, 0
	return t.table.Flush()
}

type jsonResults struct {
	out       io.Writer
	keys      []string
	separator string // goes before the next row
}

// begin numbers the columns that share a name, as those of a join do, since a reader would keep only one.
func (j *jsonResults) begin(names []any) error {
	for _, name := range names {
		key, _ := cli.PrintableJSON(name, "") // a string always encodes
		for n := 2; slices.Contains(j.keys, key); n++ {
			key, _ = cli.PrintableJSON(fmt.Sprint(name, ":", n), "")
		}
		j.keys = append(j.keys, key)
	}
	_, err := io.WriteString(j.out, "[")
	return err
}

func (j *jsonResults) row(cells []any) error {
	fields := make([]string, len(cells))
	for i, cell := range cells {
		if number, ok := cell.(float64); ok && math.IsInf(number, 0) {
			cell = cellText(cell)
		}
		text, err := cli.PrintableJSON(cell, "")
		if err != nil {
			return err
		}
		fields[i] = j.keys[i] + ":" + text
	}
	_, err := io.WriteString(j.out, j.separator+"\n{"+strings.Join(fields, ",")+"}")
	j.separator = ","
	return err
}

func (j *jsonResults) end() error {
	_, err := io.WriteString(j.out, "\n]\n")
	return err
}

type csvResults struct{ out io.Writer }

func (c csvResults) begin(names []any) error { return c.row(names) }
func (csvResults) end() error                { return nil }

// row quotes all text, which tells an empty one from NULL.
func (c csvResults) row(cells []any) error {
	fields := make([]string, len(cells))
	for i, cell := range cells {
		number, _ := cell.(float64)
		if _, isText := cell.(string); isText || math.IsInf(number, 0) {
			fields[i] = `"` + strings.ReplaceAll(escapeFormulas(cli.Printable(cellText(cell), '\n', '\t')), `"`, `""`) + `"`
		} else if cell != nil {
			fields[i] = cellText(cell)
		}
	}
	line := strings.Join(fields, ",")
	if line == "" {
		line = `""` // readers skip an empty line
	}
	_, err := io.WriteString(c.out, line+"\n")
	return err
}

const (
	formulaStart = `[=+\-@＝＋－＠]`
	blanks       = `\t-\r\x{85}\p{Z}\p{Cf}` // what a spreadsheet may trim
)

var (
	formula = regexp.MustCompile(`^([\t\n]|[` + blanks + `]*` + formulaStart + `)`)
	// A spreadsheet that is set to another separator, as it is wherever the comma marks decimals, misses the quotes and
	// starts a cell after each semicolon, tab or line end.
	formulaAfterSeparator = regexp.MustCompile(`([;\t\n]["` + blanks + `]*)(` + formulaStart + `)`)
)

// escapeFormulas puts an apostrophe before whatever a spreadsheet would take for a formula.
func escapeFormulas(text string) string {
	return formula.ReplaceAllString(formulaAfterSeparator.ReplaceAllString(text, "$1'$2"), "'$1")
}
