package errcode

import (
	"errors"
	"fmt"
	"io"
	"testing"
)

func TestOf(t *testing.T) {
	missing := NotFound.Errorf("no topic: %w", io.EOF)
	for _, c := range []struct {
		err  error
		want Code
	}{
		{nil, None},
		{Invalid.Wrap(nil), None},
		{io.EOF, Unavailable},
		{missing, NotFound},
		{fmt.Errorf("node a: %w", missing), NotFound},
		{fmt.Errorf("node a: %v", missing), Unavailable},
		{Invalid.Wrap(missing), Invalid},
		{None.Wrap(io.EOF), Unavailable},
		{Code("from-a-later-release").Wrap(io.EOF), Unavailable},
	} {
		if got := Of(c.err); got != c.want {
			t.Errorf("%v has code %q, want %q", c.err, got, c.want)
		}
	}
	if missing.Error() != "no topic: EOF" || !errors.Is(missing, io.EOF) {
		t.Errorf("%q lost its text or its cause", missing)
	}
}

func TestAStatusAloneIsPassedOnUnchanged(t *testing.T) {
	for _, row := range table {
		if row.code.row() != row {
			t.Errorf("%s has two rows", row.code)
		}
		if got := FromHTTPStatus(row.status).HTTPStatus(); got != row.status {
			t.Errorf("status %d is passed on as %d", row.status, got)
		}
	}
}
