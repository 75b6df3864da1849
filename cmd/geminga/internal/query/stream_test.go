package query

import (
	"context"
	"errors"
	"fmt"
	"testing"
)

var errBroken = errors.New("the topic has gone")

// answer runs a query on a table of 100 rows, whose reader fails at one if told to. It also counts the rows that were read.
func answer(t *testing.T, text string, failAt int) (result string, read int, err error) {
	t.Helper()
	q, err := Prepare(t.Context(), text, func(string) ([]string, error) { return []string{"n INTEGER", "name TEXT", "value"}, nil })
	if err != nil {
		t.Fatal(err)
	}
	defer q.Close()
	err = q.Fill(t.Context(), "t", func(_ context.Context, add func(...any) error) (err error) {
		for n := 1; n <= 100 && err == nil; n++ {
			if n == failAt {
				return errBroken
			}
			read++
			err = add(n, fmt.Sprint(n%3), []any{nil, "", []byte{}, 1.5, true}[n%5])
		}
		return err
	})
	if err == nil {
		err = q.Run(t.Context(), func([]any) error { return nil }, func(cells []any) error {
			result += fmt.Sprint(cells)
			return nil
		})
	}
	return result, read, err
}

func TestAQueryReadsNoRowTwiceAndNoneAfterItsLimit(t *testing.T) {
	for _, c := range []struct {
		text, want string
		read       int
	}{
		{"SELECT n FROM t LIMIT 2", "[1][2]", 2},
		{"SELECT n FROM t WHERE name = 0 LIMIT 1 OFFSET 1", "[6]", 6},
		{"SELECT count(*) FROM (SELECT n FROM t LIMIT 7)", "[7]", 7},
		{"SELECT typeof(value) FROM t LIMIT 5", "[text][blob][real][integer][null]", 5},
		{"SELECT n FROM t ORDER BY n DESC LIMIT 1", "[100]", 100},
		{"SELECT n FROM t WHERE rowid IN (3, 5) OR n IN (7, 9) ORDER BY n", "[3][5][7][9]", 100},
		{"SELECT name, count(*) FROM t GROUP BY name", "[0 33][1 34][2 33]", 100},
		{"SELECT count(*) FROM t a JOIN t b ON a.n = b.n + 1", "[99]", 100},
		{"SELECT count(*) FROM (VALUES (1), (2)) CROSS JOIN t", "[200]", 100},
		{"SELECT (SELECT count(*) FROM t WHERE n <= column1) FROM (VALUES (1), (2))", "[1][2]", 100},
		{"WITH RECURSIVE r(i) AS (SELECT 1 UNION SELECT n FROM r, t WHERE n = i * 2) SELECT max(i) FROM r", "[64]", 100},
	} {
		if got, read, err := answer(t, c.text, 0); err != nil || got != c.want || read != c.read {
			t.Errorf("%s gives %s after %d rows, and %v; want %s after %d", c.text, got, read, err, c.want, c.read)
		}
	}
	if got, _, err := answer(t, "EXPLAIN QUERY PLAN SELECT n FROM t", 0); err != nil || got == "" {
		t.Errorf("the plan is %q, and %v", got, err)
	}
}

func TestATableThatCannotBeReadFailsTheQuery(t *testing.T) {
	for _, failAt := range []int{1, 50} {
		if got, _, err := answer(t, "SELECT count(*) FROM t", failAt); !errors.Is(err, errBroken) || got != "" {
			t.Errorf("a failure at row %d gives %q and %v", failAt, got, err)
		}
	}
}
