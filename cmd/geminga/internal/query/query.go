// Package query runs one SELECT in a private SQLite database, whose tables its caller fills.
//
// The database is SQLite's own temporary one: it stays in memory while it fits the cache, and then spills
// to a file that is unlinked as soon as it is made. So nothing is left behind, however the program ends.
// A table that the query goes through only once is not stored at all: see [stream].
//
// No other package imports SQLite, which is slow to compile.
package query

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"modernc.org/sqlite"

	"github.com/geminga-mq/geminga/internal/bom"
)

// With _dqs off, a misspelt "column" is an error and not a string.
const (
	source = "file:?_dqs=0"
	setUp  = "PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; PRAGMA temp_store = FILE; PRAGMA cache_size = -32768"
)

// Query is a checked statement with the tables that it names, which start empty.
type Query struct {
	Tables  []string
	text    string
	db      *sql.DB
	conn    *sql.Conn
	columns map[string][]string
	stream  stream
}

// Reader adds a table's rows, and stops at an error from add.
type Reader = func(ctx context.Context, add func(row ...any) error) error

// Prepare checks a query. Columns defines the table of a name, each as in CREATE TABLE, or says why there is none.
func Prepare(ctx context.Context, text string, columns func(table string) ([]string, error)) (*Query, error) {
	text, quoted, err := singleSelect(text)
	if err != nil {
		return nil, err
	}
	q := &Query{text: text, columns: map[string][]string{}}
	own := connector{new(sqlite.Driver)}
	if err := own.sqlite.RegisterModule(streamModule, &q.stream); err != nil {
		return nil, err
	}
	q.db = sql.OpenDB(own)
	q.conn, err = q.db.Conn(ctx)
	if err == nil {
		_, err = q.conn.ExecContext(ctx, setUp)
	}
	if err == nil {
		err = q.createTables(ctx, columns)
	}
	if err == nil {
		err = q.checkCase(quoted)
	}
	if err != nil {
		q.Close()
		return nil, err
	}
	return q, nil
}

// createTables learns of each table from SQLite's complaint that it is missing. Only its parser can tell them from aliases.
func (q *Query) createTables(ctx context.Context, columns func(string) ([]string, error)) error {
	for {
		err := q.readOnly(func() error {
			statement, err := q.conn.PrepareContext(ctx, q.text)
			if err != nil {
				return err
			}
			return statement.Close()
		})
		name, missing := strings.CutPrefix(sqliteMessage(err), "no such table: ")
		if !missing || slices.Contains(q.Tables, name) {
			return q.explain(err)
		}
		q.columns[name], err = columns(name)
		if err != nil {
			return err
		}
		if _, err := q.conn.ExecContext(ctx, fmt.Sprintf("CREATE TABLE %s (%s)", quote(name), strings.Join(q.columns[name], ", "))); err != nil {
			return q.explain(err)
		}
		q.Tables = append(q.Tables, name)
	}
}

// checkCase refuses two topics that SQLite would take for one.
func (q *Query) checkCase(quoted []string) error {
	for _, table := range q.Tables {
		for _, name := range quoted {
			if strings.Contains(name, "/") && name != table && strings.EqualFold(name, table) {
				return fmt.Errorf("SQL cannot tell %q from %q; write persistent:// before one of them", name, table)
			}
		}
	}
	return nil
}

func quote(name string) string { return `"` + strings.ReplaceAll(name, `"`, `""`) + `"` }

// readOnly runs work while SQLite refuses to compile anything but a read.
func (q *Query) readOnly(work func() error) error {
	authorize := func(check sqlite.AuthorizerFn) error {
		return q.conn.Raw(func(conn any) error { return conn.(sqlite.AuthorizerRegisterer).RegisterAuthorizer(check) })
	}
	if err := authorize(allowReads); err != nil {
		return err
	}
	return cmp.Or(work(), authorize(nil))
}

func allowReads(action sqlite.AuthorizerActionCode, _, _, _, _ string) sqlite.AuthorizerReturnCode {
	switch action {
	case sqlite.AuthSelect, sqlite.AuthRead, sqlite.AuthFunction, sqlite.AuthRecursive:
		return sqlite.AuthorizerOK
	default:
		return sqlite.AuthorizerDeny
	}
}

// Fill gives a table its rows, either now or as Run needs them.
func (q *Query) Fill(ctx context.Context, table string, read Reader) error {
	if once, err := q.scansOnce(ctx); err != nil {
		return q.explain(err)
	} else if once {
		q.stream = stream{columns: q.columns[table], read: func(add func(...any) error) error { return read(ctx, add) }}
		_, err := q.conn.ExecContext(ctx, fmt.Sprintf("DROP TABLE %s; CREATE VIRTUAL TABLE %[1]s USING %s", quote(table), streamModule))
		return q.explain(err)
	}
	tx, err := q.conn.BeginTx(ctx, nil)
	if err != nil {
		return err
	}
	defer func() { _ = tx.Rollback() }()
	insert, err := tx.PrepareContext(ctx, fmt.Sprintf("INSERT INTO %s VALUES (?%s)", quote(table), strings.Repeat(", ?", len(q.columns[table])-1)))
	if err != nil {
		return err
	}
	// The driver would start a goroutine for each row that could be cancelled.
	err = read(ctx, func(row ...any) error {
		_, err := insert.ExecContext(context.WithoutCancel(ctx), row...)
		return err
	})
	if err == nil {
		err = tx.Commit()
	}
	return q.explain(err)
}

// Run passes the names of the result's columns to begin, and then each row, whose slice is used again.
func (q *Query) Run(ctx context.Context, begin, row func(cells []any) error) error {
	err := q.readOnly(func() error {
		rows, err := q.conn.QueryContext(ctx, q.text)
		if err != nil {
			return err
		}
		defer rows.Close()
		names, err := rows.Columns()
		if err != nil {
			return err
		}
		cells, targets := make([]any, len(names)), make([]any, len(names))
		for i, name := range names {
			cells[i], targets[i] = name, &cells[i]
		}
		err = begin(cells)
		for err == nil && rows.Next() {
			if err = rows.Scan(targets...); err == nil {
				err = row(cells)
			}
		}
		return cmp.Or(err, rows.Err())
	})
	return cmp.Or(q.stream.err, q.explain(err)) // SQLite keeps only the text of the former
}

func (q *Query) Close() {
	if q.conn != nil {
		_ = q.conn.Close()
	}
	_ = q.db.Close()
}

const example = `SELECT * FROM "tenant/namespace/topic"`

var (
	errWrites = errors.New("sql only reads; write a SELECT, such as " + example)

	// token matches a comment, a quoted text or name, a word, or any other character.
	token = regexp.MustCompile(`(?s)--[^\n]*|/\*.*?(?:\*/|$)|(?:'[^']*')+|(?:"[^"]*")+|` + "(?:`[^`]*`)+" + `|\[[^\]]*\]|\w+|\S`)
	// wrapping matches what the driver puts around SQLite's own words.
	wrapping = regexp.MustCompile(`^SQL logic error: | \(\d+\)$`)
)

// singleSelect returns the text's one statement, and the names that are quoted in it. The driver would run a whole script.
func singleSelect(text string) (statement string, quoted []string, err error) {
	text = string(bom.Decode([]byte(text)))
	if strings.ContainsRune(text, 0) {
		return "", nil, errors.New("the query has a NUL byte; save it as UTF-8")
	}
	var first string
	for _, at := range token.FindAllStringIndex(text, -1) {
		switch word := text[at[0]:at[1]]; {
		case strings.HasPrefix(word, "--"), strings.HasPrefix(word, "/*"), word == ";" && (statement != "" || first == ""):
		case statement != "":
			return "", nil, errors.New("sql runs one statement; join them with WITH or UNION ALL, or run it once for each")
		case word == ";":
			statement = text[:at[0]]
		case first == "":
			first = word
		case len(word) > 2 && strings.ContainsAny(word[:1], "\"`["):
			quoted = append(quoted, word[1:len(word)-1])
		}
	}
	switch {
	case first == "":
		return "", nil, errors.New("the query is empty; write one such as " + example)
	case !slices.Contains([]string{"SELECT", "WITH", "VALUES", "EXPLAIN"}, strings.ToUpper(first)):
		return "", nil, fmt.Errorf("the query starts with %.40q, and %w", first, errWrites)
	case statement == "":
		statement = text
	}
	return statement, quoted, nil
}

// sqliteMessage returns SQLite's words, or "" if the error is not its own.
func sqliteMessage(err error) string {
	if e, ok := errors.AsType[*sqlite.Error](err); ok {
		return wrapping.ReplaceAllString(e.Error(), "")
	}
	return ""
}

// explain adds to SQLite's words what to do about them.
func (q *Query) explain(err error) error {
	words := sqliteMessage(err)
	has := func(parts ...string) bool {
		return slices.ContainsFunc(parts, func(part string) bool { return strings.Contains(words, part) })
	}
	advice := "correct it in SQLite's dialect, as in " + example
	switch {
	case err != nil && strings.HasPrefix(err.Error(), "missing "): // the driver's word for a parameter
		return errors.New("the query has a parameter; write its value in its place")
	case words == "":
		return err
	case has("no such column") && len(q.Tables) > 0:
		advice = "put text in single quotes, or use one of " + strings.Join(q.columnNames(), ", ")
	case has(`near "/"`, `near "-"`, `near ":"`, "no such table"):
		advice = "put a topic's name in double quotes, as in " + example
	case has("ambiguous column"):
		advice = "give each table an alias, and write that before the column"
	case has("malformed JSON"):
		advice = "keep to the rows that are JSON, with WHERE json_valid(value)"
	case has("not authorized", "authorization denied", "may not be modified"):
		return errWrites
	case has("disk is full", "disk I/O error", "unable to open"):
		return fmt.Errorf("the tables do not fit in a temporary file (%s); set $TMPDIR to a folder with more room", words)
	}
	return fmt.Errorf("the query is wrong (%.300s); %s", words, advice)
}

func (q *Query) columnNames() (names []string) {
	for _, table := range q.Tables {
		for _, definition := range q.columns[table] {
			if name, _, _ := strings.Cut(definition, " "); !slices.Contains(names, name) {
				names = append(names, name)
			}
		}
	}
	return names
}
