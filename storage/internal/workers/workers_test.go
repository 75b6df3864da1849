package workers

import (
	"sync"
	"sync/atomic"
	"testing"
)

// Each job blocks until all have begun, so the test ends only if none waits for another.
func TestJobsThatBlockHoldNoOtherUp(t *testing.T) {
	p := NewPool()
	defer p.Close()
	for round := range 50 { // the later ones meet idle workers
		var begun sync.WaitGroup
		begun.Add(round)
		for range round {
			p.Run(func() {
				begun.Done()
				begun.Wait()
			})
		}
		begun.Wait()
	}
}

func TestEveryJobRunsOnceAroundClose(t *testing.T) {
	p := NewPool()
	var runs atomic.Int64
	for range 1000 {
		p.Run(func() { p.Run(func() { runs.Add(1) }) })
	}
	p.Close()
	if runs.Load() != 1000 {
		t.Errorf("%d of 1000 jobs have run", runs.Load())
	}
}
