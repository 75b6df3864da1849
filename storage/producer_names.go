package storage

import (
	"errors"
	"time"
)

const (
	// producerRetention is how long the sequence ids of a producer that is silent and not attached are kept.
	producerRetention = 6 * time.Hour
	// generatedNameRetention is how long they are kept at least, if the name is generated and its room is needed.
	// It is well beyond a stock client's longest pause between attempts to connect.
	generatedNameRetention = 5 * time.Minute

	// Names are looked through once their number has doubled beyond fewNames, and every nameSweep.
	// A log that has no room does so every crowdedSweep.
	fewNames     = 256
	nameSweep    = 10 * time.Minute
	crowdedSweep = 100 * time.Millisecond
)

// ErrTooManyProducers refuses a name that a log has no room to remember.
var ErrTooManyProducers = errors.New("the log remembers too many producer names")

// ProducerNames counts the names that a log remembers.
type ProducerNames struct {
	Count int
	// Bytes is about the memory that they and their sequence ids take.
	Bytes int64
	// ForgottenEarly counts the generated names that made room for others, since the log was opened.
	ForgottenEarly int64
}

func (ps *Producers) Names() ProducerNames {
	ps.mu.Lock()
	defer ps.mu.Unlock()
	return ProducerNames{Count: len(ps.summary.producers.byName), Bytes: ps.summary.producers.bytes, ForgottenEarly: ps.forgottenEarly}
}

// Attach has the log remember a name until Detach at least. A name
// that is new is refused if the log would then remember more than limit.
func (ps *Producers) Attach(name string, limit int, now time.Time) error {
	ps.mu.Lock()
	defer ps.mu.Unlock()
	if ps.summary.producers.byName[name] == nil {
		crowded := len(ps.summary.producers.byName) >= limit
		if crowded && now.Sub(ps.swept) > crowdedSweep || len(ps.summary.producers.byName) >= 2*max(ps.namesAfterSweep, fewNames/2) {
			ps.sweepNames(now, crowded)
		}
		if len(ps.summary.producers.byName) >= limit && ps.finished > 0 {
			ps.sweepNames(now, false)
		}
		if len(ps.summary.producers.byName) >= limit {
			return ErrTooManyProducers
		}
	}
	ps.summary.producers.change(name, func(p *producerState, _ int) { p.attached, p.finished = p.attached+1, false })
	return nil
}

// Detach follows Attach, once the producer's appends have their outcomes.
// finished says that its client will send nothing again.
func (ps *Producers) Detach(name string, finished bool) {
	ps.mu.Lock()
	defer ps.mu.Unlock()
	p := ps.summary.producers.byName[name]
	p.attached--
	p.finished = finished && ps.generated(name)
	if p.finished {
		ps.finished++
	}
	if p.attached == 0 && p.time == 0 {
		ps.summary.producers.bytes -= p.size(name)
		delete(ps.summary.producers.byName, name)
	}
}

// sweepNames forgets the names that nobody will use again, and if the log is
// crowded the generated ones that probably nobody will. mu is held.
func (ps *Producers) sweepNames(now time.Time, crowded bool) {
	ps.summary.producers.remove(func(_ string, p *producerState) bool { return p.finished || p.silentFor(now) > producerRetention })
	if crowded {
		ps.forgottenEarly += int64(ps.summary.producers.remove(func(name string, p *producerState) bool {
			return p.silentFor(now) > generatedNameRetention && ps.generated(name)
		}))
	}
	if len(ps.summary.runs.names) > 0 {
		ps.summary.runs.sweep(now, ps.replication.firstUnreplicated())
	}
	ps.swept, ps.namesAfterSweep, ps.finished = now, len(ps.summary.producers.byName), 0
}

// checkNames frees the names of a log that is idle. mu is held.
func (ps *Producers) checkNames(now time.Time) {
	if len(ps.summary.producers.byName)+len(ps.summary.runs.names) > 0 && now.Sub(ps.swept) > nameSweep {
		ps.sweepNames(now, false)
	}
}

func (p *producerState) silentFor(now time.Time) time.Duration {
	return now.Sub(time.UnixMilli(p.time))
}

// Knows reports whether deduplication has a producer's name already.
func (ps *Producers) Knows(producer string) bool {
	ps.mu.Lock()
	defer ps.mu.Unlock()
	return ps.summary.producers.byName[producer] != nil
}
