package storage

import (
	"context"
	"testing"
)

// A caller that is told of a failure acts as if the cursor had not changed, so a change must not go on behind its back.
func TestACursorsChangeOutlastsItsCaller(t *testing.T) {
	s := startService(t, Options{}, quickTiming)
	l := openLog(t, s)
	cursor := newCursor(t, l, "sub")
	fill(t, l, 10)
	cursor.AckThrough(9)
	gone, hangUp := context.WithCancel(t.Context())
	hangUp()

	must(t, cursor.Seek(gone, 3))
	if floor := cursor.Floor(); floor != 3 {
		t.Errorf("the seek has returned with the cursor at %d", floor)
	}
	must(t, cursor.Delete(gone))
	if left := l.Cursors(); len(left) > 0 {
		t.Errorf("the delete has returned with %d cursors left", len(left))
	}
}
