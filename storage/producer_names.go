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

// ProducerNames counts the names that the log remembers.
func (l *Log) ProducerNames() ProducerNames {
	l.mu.Lock()
	defer l.mu.Unlock()
	return ProducerNames{Count: len(l.summary.producers), Bytes: l.summary.producerBytes, ForgottenEarly: l.dedup.forgottenEarly}
}

// AttachProducer has the log remember a name until DetachProducer at least. A name
// that is new is refused if the log would then remember more than limit.
func (l *Log) AttachProducer(name string, limit int, now time.Time) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	s, d := &l.summary, &l.dedup
	if s.producers[name] == nil {
		crowded := len(s.producers) >= limit
		if crowded && now.Sub(d.swept) > crowdedSweep || len(s.producers) >= 2*max(d.namesAfterSweep, fewNames/2) {
			l.sweepNames(now, crowded)
		}
		if len(s.producers) >= limit && d.finished > 0 {
			l.sweepNames(now, false)
		}
		if len(s.producers) >= limit {
			return ErrTooManyProducers
		}
	}
	s.changeProducer(name, func(p *producerState, _ int) { p.attached, p.finished = p.attached+1, false })
	return nil
}

// DetachProducer follows AttachProducer, once the producer's appends have their outcomes.
// finished says that its client will send nothing again.
func (l *Log) DetachProducer(name string, finished bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	s := &l.summary
	p := s.producers[name]
	p.attached--
	p.finished = finished && l.dedup.generated(name)
	if p.finished {
		l.dedup.finished++
	}
	if p.attached == 0 && p.time == 0 {
		s.producerBytes -= p.size(name)
		delete(s.producers, name)
	}
}

// sweepNames forgets the names that nobody will use again, and if the log is
// crowded the generated ones that probably nobody will. l.mu is held.
func (l *Log) sweepNames(now time.Time, crowded bool) {
	s, d := &l.summary, &l.dedup
	s.forgetProducers(func(_ string, p *producerState) bool { return p.finished || p.silentFor(now) > producerRetention })
	if crowded {
		d.forgottenEarly += int64(s.forgetProducers(func(name string, p *producerState) bool {
			return p.silentFor(now) > generatedNameRetention && d.generated(name)
		}))
	}
	if len(s.runs.names) > 0 {
		s.runs.sweep(now, l.firstUnreplicated())
	}
	d.swept, d.namesAfterSweep, d.finished = now, len(s.producers), 0
}

// checkNames frees the names of a log that is idle. l.mu is held.
func (l *Log) checkNames(now time.Time) {
	l.dedup.index.forgetIfIdle(now)
	if len(l.summary.producers)+len(l.summary.runs.names) > 0 && now.Sub(l.dedup.swept) > nameSweep {
		l.sweepNames(now, false)
	}
}

func (p *producerState) silentFor(now time.Time) time.Duration {
	return now.Sub(time.UnixMilli(p.time))
}
