package tasks

import (
	"slices"
	"testing"
)

func TestAGroupEndsItsHandlersOnceAndBeforeItsTasks(t *testing.T) {
	g := NewGroup()
	var stopped []string
	for _, name := range []string{"first", "second"} {
		g.OnStop(func() {
			if g.Context().Err() == nil {
				stopped = append(stopped, name)
			}
		})
	}
	g.Stop()
	g.Stop()
	if !slices.Equal(stopped, []string{"first", "second"}) {
		t.Errorf("got %v", stopped)
	}
}
