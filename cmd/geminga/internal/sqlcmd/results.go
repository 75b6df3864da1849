package sqlcmd

import (
	"fmt"
	"io"
	"math"
	"slices"
	"strconv"
	"strings"
	"unicode"

	"github.com/geminga-mq/geminga/cmd/geminga/internal/cli"
)

// resultWriter prints the result of a query. A cell is nil, an int64, a float64, a string or a []byte.
type resultWriter interface {
	begin(columns []string) error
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

func cellsOf(names []string) []any {
	cells := make([]any, len(names))
	for i, name := range names {
		cells[i] = name
	}
	return cells
}

// Rows are lined up in blocks, so that a result need not fit in memory.
const alignedRows, alignedBytes = 1000, 4 << 20

type tableResults struct {
	table       cli.Columns
	rows, bytes int
}

func (t *tableResults) begin(names []string) error { return t.row(cellsOf(names)) }
func (t *tableResults) end() error                 { return t.table.Flush() }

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
	out  io.Writer
	keys []string
	rows int
}

// begin numbers the columns that share a name, as those of a join do, since a reader would keep only one.
func (j *jsonResults) begin(names []string) error {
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
	separator := ",\n"
	j.rows++
	if j.rows == 1 {
		separator = "\n"
	}
	_, err := io.WriteString(j.out, separator+"{"+strings.Join(fields, ",")+"}")
	return err
}

func (j *jsonResults) end() error {
	_, err := io.WriteString(j.out, "\n]\n")
	return err
}

type csvResults struct{ out io.Writer }

func (c csvResults) begin(names []string) error { return c.row(cellsOf(names)) }
func (csvResults) end() error                   { return nil }

// row quotes all text, which tells an empty one from NULL.
func (c csvResults) row(cells []any) error {
	fields := make([]string, len(cells))
	for i, cell := range cells {
		number, _ := cell.(float64)
		if _, isText := cell.(string); isText || math.IsInf(number, 0) {
			fields[i] = `"` + strings.ReplaceAll(escapeFormula(escapeFormulasAfterSeparators(cli.Printable(cellText(cell), '\n', '\t'))), `"`, `""`) + `"`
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

const formulaStarts = "=+-@＝＋－＠"

// escapeFormula puts an apostrophe before text that a spreadsheet would take for a formula, perhaps after trimming it.
func escapeFormula(text string) string {
	for i, r := range text {
		if strings.ContainsRune(formulaStarts, r) || i == 0 && (r == '\t' || r == '\n') {
			return "'" + text
		}
		if !isBlank(r) {
			break
		}
	}
	return text
}

// escapeFormulasAfterSeparators does the same after each semicolon, tab and line end. A spreadsheet that is set to another separator,
// as it is wherever the comma marks decimals, misses the quotes and starts a cell there.
func escapeFormulasAfterSeparators(text string) string {
	var out strings.Builder
	starting := false
	for _, r := range text {
		if starting && strings.ContainsRune(formulaStarts, r) {
			out.WriteByte('\'')
		}
		out.WriteRune(r)
		starting = r == ';' || r == '\t' || r == '\n' || starting && (r == '"' || isBlank(r))
	}
	return out.String()
}

func isBlank(r rune) bool { return unicode.IsSpace(r) || unicode.Is(unicode.Cf, r) }
