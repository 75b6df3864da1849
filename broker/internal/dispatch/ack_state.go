package dispatch

import (
	"fmt"
	"time"

	"github.com/geminga-mq/geminga/internal/memory"
)

// An ack that was accepted is never dropped. So a subscription whose acks take too much memory is paused: it is sent
// only the entries that fill the holes between its acks. If acks for entries that it already has would still make more
// holes, those acks are refused.

const (
	// ackAllowance is what a subscription's acks may take, however much its tenant holds.
	ackAllowance = 1 << 10
	// The acks are measured again once they may have grown by measureAcksAfter, or by a part of their size.
	measureAcksAfter, measureAcksPart = 1 << 10, 64
	// A paused subscription with less than smallAckState is measured after every ack, so that it resumes at once.
	smallAckState = 16 << 10
	// The most that an ack adds, besides the words of its mask.
	wholeAckCost, partAckCost = 2, 72
	// resendAfter is how long a consumer stays after an ack was refused. Few clients ask for a receipt, so
	// the application learns of the refusal only by getting the message again, for which it must reconnect.
	resendAfter = 10 * time.Second
)

// ackState tracks the memory that a subscription's cursor takes. Subscription.mu guards it.
type ackState struct {
	charge     memory.Charge
	unmeasured int64
	// While paused, no entry from end on is sent.
	paused bool
	end    int64

	refused   int64
	refusedAt time.Time // of the first refusal since the consumers were last closed
}

// measureAcks needs s.mu.
func (s *Subscription) measureAcks() {
	a := &s.ackState
	if a.charge.Account == nil {
		return
	}
	var bytes int64
	if !s.closed {
		bytes, a.end = s.cursor.Footprint()
	}
	a.charge.Set(bytes)
	a.paused, a.unmeasured = a.charge.Account.BlocksHolder(bytes, ackAllowance), 0
}

// admitAck reports whether an ack is taken, given the words of its mask, if it has one. s.mu is held.
func (s *Subscription) admitAck(index int64, words int) bool {
	a, partly := &s.ackState, words > 0
	if a.unmeasured >= max(measureAcksAfter, a.charge.Bytes()/measureAcksPart) {
		s.measureAcks()
	}
	if a.paused && a.charge.Account.Full() && s.cursor.Scatters(index, partly) {
		a.refused++
		if a.refusedAt.IsZero() {
			a.refusedAt = time.Now()
		}
		return false
	}
	a.unmeasured += wholeAckCost
	if partly {
		a.unmeasured += partAckCost + 8*int64(words)
	}
	return true
}

// refusalError returns the error for a command of which an ack was refused, unless it has an earlier one.
func (a *ackState) refusalError(earlier error) error {
	if earlier != nil {
		return earlier
	}
	return fmt.Errorf("an ack was refused, and its message will be sent again: ack the oldest messages first, since %w", a.charge.Account.Refusal())
}

// afterAcks measures a small paused subscription again, so that it resumes at once. s.mu is held.
func (s *Subscription) afterAcks() {
	if a := &s.ackState; a.paused && a.charge.Bytes() < smallAckState {
		s.measureAcks()
	}
}

// deliverable returns the index before which entries may be sent, given the log's end.
func (a *ackState) deliverable(end int64) int64 {
	if a.paused {
		return min(end, a.end)
	}
	return end
}

// CheckAckState takes in what has changed other than by a consumer's ack, and reports whether delivery is paused.
// It may close the consumers.
func (s *Subscription) CheckAckState(now time.Time) (paused bool) {
	s.mu.Lock()
	a := &s.ackState
	was := a.paused
	s.measureAcks()
	if was {
		s.wakePump()
	}
	paused = a.paused
	resend := !a.refusedAt.IsZero() && (!paused || now.Sub(a.refusedAt) >= resendAfter)
	if resend {
		a.refusedAt = time.Time{}
	}
	s.mu.Unlock()
	if resend {
		for _, c := range s.Members() {
			c.Evict()
		}
	}
	return paused
}

// AckState describes the memory that a subscription's acks take.
type AckState struct {
	Bytes   int64
	Paused  bool
	Refused int64 // acks, since the subscription was loaded
}

// AckState is as of the last measurement.
func (s *Subscription) AckState() AckState {
	s.mu.Lock()
	defer s.mu.Unlock()
	return AckState{Bytes: s.ackState.charge.Bytes(), Paused: s.ackState.paused, Refused: s.ackState.refused}
}
