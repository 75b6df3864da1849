// Package query runs one SELECT in a private SQLite database, whose tables its caller fills.
//
// The database is SQLite's own temporary one: it stays in memory while it fits the cache, and then spills
// to a file that is unlinked as soon as it is made. So nothing is left behind, however the program ends.
//
// No other package imports SQLite, which is slow to compile.
package query

import (
	"cmp"
	"context"
	"database/sql"
	"fmt"
	"slices"
	"strings"

	"modernc.org/sqlite"
)

// With _dqs off, a misspelt "column" is an error and not a string.
const (
	source = "file:?_dqs=0"
	setUp  = "PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; PRAGMA temp_store = FILE; PRAGMA cache_size = -32768"
)

// Query is a checked statement with the tables that it names, which start empty.
type Query struct {
	text    string
	db      *sql.DB
	conn    *sql.Conn
	tables  []string
	columns map[string][]string
}

// Prepare checks a query. Columns defines the table of a name, each as in CREATE TABLE, or says why there is none.
func Prepare(ctx context.Context, text string, columns func(table string) ([]string, error)) (*Query, error) {
	text, quoted, err := singleSelect(text)
	if err != nil {
		return nil, err
	}
	q := &Query{text: text, columns: map[string][]string{}}
	q.db, err = sql.Open("sqlite", source)
	if err != nil {
		return nil, err
	}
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
		if !missing || slices.Contains(q.tables, name) {
			return q.explain(err)
		}
		q.columns[name], err = columns(name)
		if err != nil {
			return err
		}
		if _, err := q.conn.ExecContext(ctx, fmt.Sprintf("CREATE TABLE %s (%s)", quote(name), strings.Join(q.columns[name], ", "))); err != nil {
			return q.explain(err)
		}
		q.tables = append(q.tables, name)
	}
}

// checkCase refuses two topics that SQLite would take for one.
func (q *Query) checkCase(quoted []string) error {
	for _, table := range q.tables {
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

// Tables returns the names of the tables that the query reads.
func (q *Query) Tables() []string { return q.tables }

// Fill inserts the rows that read adds.
func (q *Query) Fill(ctx context.Context, table string, read func(ctx context.Context, add func(row ...any) error) error) error {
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
func (q *Query) Run(ctx context.Context, begin func(columns []string) error, row func(cells []any) error) error {
	return q.explain(q.readOnly(func() error {
		rows, err := q.conn.QueryContext(ctx, q.text)
		if err != nil {
			return err
		}
		defer rows.Close()
		names, err := rows.Columns()
		if err == nil {
			err = begin(names)
		}
		cells, targets := make([]any, len(names)), make([]any, len(names))
		for i := range cells {
			targets[i] = &cells[i]
		}
		for err == nil && rows.Next() {
			if err = rows.Scan(targets...); err == nil {
				err = row(cells)
			}
		}
		return cmp.Or(err, rows.Err())
	}))
}

// Close discards the tables.
func (q *Query) Close() {
	if q.conn != nil {
		_ = q.conn.Close()
	}
	_ = q.db.Close()
}
