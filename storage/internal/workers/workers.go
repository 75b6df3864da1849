// Package workers runs short jobs, of which none waits for another to end.
//
// A goroutine for each job would do that too, but each would grow a stack of its own. A [Pool] has one worker take job
// after job, and keeps a second on its way for as long as any job is queued. If the first blocks, the second takes over.
package workers

import (
	"runtime"
	"sync"

	"github.com/geminga-mq/geminga/storage/internal/fifo"
)

// Pool starts jobs in the order in which it gets them. Its user bounds how many there are.
type Pool struct {
	maxIdle int
	workers sync.WaitGroup

	mu   sync.Mutex
	wake sync.Cond
	jobs fifo.Queue[func()]
	idle int
	// summoned says that a worker has been woken or started, and has yet to look at the queue.
	summoned bool
	closed   bool
}

func NewPool() *Pool {
	p := &Pool{maxIdle: runtime.GOMAXPROCS(0)}
	p.wake.L = &p.mu
	return p
}

// Run has a worker run a job. After Close, it runs the job itself.
func (p *Pool) Run(job func()) {
	p.mu.Lock()
	if p.closed {
		p.mu.Unlock()
		job()
		return
	}
	p.jobs.Push(job)
	p.summon()
	p.mu.Unlock()
}

// summon sees to it that a worker is on its way if a job is queued. mu is held.
func (p *Pool) summon() {
	if p.summoned || p.jobs.Len() == 0 {
		return
	}
	p.summoned = true
	if p.idle == 0 {
		p.workers.Go(p.work)
		return
	}
	p.idle--
	p.wake.Signal()
}

func (p *Pool) work() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for {
		p.summoned = false
		for p.jobs.Len() > 0 {
			job := p.jobs.Items()[0]
			p.jobs.Pop(1)
			p.summon()
			p.mu.Unlock()
			job()
			p.mu.Lock()
		}
		if p.closed || p.idle == p.maxIdle {
			return
		}
		p.idle++
		p.wake.Wait()
	}
}

// Close returns once the jobs that were queued have ended.
func (p *Pool) Close() {
	p.mu.Lock()
	p.closed, p.idle = true, 0
	p.wake.Broadcast()
	p.mu.Unlock()
	p.workers.Wait()
}
