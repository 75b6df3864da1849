package query

import (
	"context"
	"database/sql/driver"
	"errors"
	"fmt"
	"iter"
	"strings"

	"modernc.org/sqlite"
	"modernc.org/sqlite/vtab"
)

const streamModule = "stream"

// scansOnce reports whether SQLite's plan has a single loop, apart from those over the rows that it gives. A table in an
// inner loop is better stored, where SQLite can index it.
func (q *Query) scansOnce(ctx context.Context) (bool, error) {
	if len(q.Tables) != 1 {
		return false, nil
	}
	plan, err := q.conn.QueryContext(ctx, "EXPLAIN QUERY PLAN "+q.text)
	if strings.Contains(sqliteMessage(err), "syntax error") {
		return false, nil // the query is an EXPLAIN itself
	} else if err != nil {
		return false, err
	}
	defer plan.Close()
	loops := 0
	for plan.Next() {
		var step string
		if err := plan.Scan(new(any), new(any), new(any), &step); err != nil {
			return false, err
		}
		if strings.HasPrefix(step, "SEARCH ") || strings.HasPrefix(step, "SCAN ") && !strings.HasPrefix(step, "SCAN (subquery-") {
			loops++
		}
	}
	return loops == 1, plan.Err()
}

// stream is a virtual table that reads each row as SQLite asks for it. So a LIMIT ends the reading, and nothing is stored.
// Cells are not converted to their columns' types. A query has at most one, which is also its module.
type stream struct {
	columns []string
	read    func(add func(row ...any) error) error
	err     error // from read
}

func (s *stream) Create(c vtab.Context, _ []string) (vtab.Table, error) {
	return s, c.Declare(fmt.Sprintf("CREATE TABLE streamed (%s)", strings.Join(s.columns, ", ")))
}

func (s *stream) Connect(c vtab.Context, args []string) (vtab.Table, error) { return s.Create(c, args) }
func (s *stream) Open() (vtab.Cursor, error)                                { return &cursor{stream: s, stop: func() {}}, nil }
func (*stream) Disconnect() error                                           { return nil }
func (*stream) Destroy() error                                              { return nil }

// BestIndex takes no constraint, so that SQLite checks them all in one pass.
func (*stream) BestIndex(info *vtab.IndexInfo) error {
	for i := range info.Constraints {
		info.Constraints[i].ArgIndex = -1
	}
	return nil
}

var errEnough = errors.New("the query needs no more rows")

func (s *stream) rows(yield func([]any) bool) {
	err := s.read(func(row ...any) error {
		if !yield(row) {
			return errEnough
		}
		return nil
	})
	if !errors.Is(err, errEnough) {
		s.err = err
	}
}

type cursor struct {
	stream *stream
	next   func() ([]any, bool)
	stop   func()
	row    []any // nil at the end
	number int64
}

func (c *cursor) Filter(int, string, []vtab.Value) error {
	c.stop()
	c.next, c.stop = iter.Pull(c.stream.rows)
	c.number = 0
	return c.Next()
}

func (c *cursor) Next() error {
	c.row, _ = c.next()
	c.number++
	return c.stream.err
}

func (c *cursor) Column(i int) (vtab.Value, error) {
	return driver.DefaultParameterConverter.ConvertValue(c.row[i])
}

func (c *cursor) Eof() bool             { return c.row == nil }
func (c *cursor) Rowid() (int64, error) { return c.number, nil }

func (c *cursor) Close() error {
	c.stop()
	return nil
}

// connector opens a query's database with a driver of its own, since a module is registered with a driver.
type connector struct{ sqlite *sqlite.Driver }

func (c connector) Connect(context.Context) (driver.Conn, error) { return c.sqlite.Open(source) }
func (c connector) Driver() driver.Driver                        { return c.sqlite }
