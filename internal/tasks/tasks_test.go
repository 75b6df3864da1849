package tasks

import (
	"context"
	"errors"
	"maps"
	"slices"
	"strconv"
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

func TestGatherKeepsAnswersApartFromFailures(t *testing.T) {
	answers, failures := Gather([]string{"1", "two", "3"}, 2, strconv.Atoi)
	if !maps.Equal(answers, map[string]int{"1": 1, "3": 3}) || len(failures) != 1 || failures["two"] == nil {
		t.Errorf("got %v and %v", answers, failures)
	}
}

func TestACallbackThatComesAfterItsCallerHasGoneDoesNotBlock(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	var late func(int, error)
	if _, err := AwaitCallback(ctx, func(done func(int, error)) { late = done }); !errors.Is(err, context.Canceled) {
		t.Errorf("got %v", err)
	}
	late(1, nil)
}

func TestTheZeroGroupKeepsNoContextWhileIdleAndStillStopsItsTasks(t *testing.T) {
	var g Group
	g.Go(func(context.Context) {})
	g.running.Wait()
	if g.ctx != nil {
		t.Error("an idle group has a context")
	}
	inner := make(chan struct{})
	g.Go(func(context.Context) {
		g.Go(func(ctx context.Context) {
			close(inner)
			<-ctx.Done()
		})
	})
	<-inner
	g.Stop()
	if g.Go(func(context.Context) {}) || g.Context().Err() == nil {
		t.Error("a group goes on after Stop")
	}
}
