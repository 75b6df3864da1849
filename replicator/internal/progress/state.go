// Package progress keeps one subscription's acks the same in every region. It does no I/O and reads no clock.
//
// A [Subscription] is one region's copy of a [State], and tracks what each peer has yet to confirm. The state says
// which messages the subscription is done with, by origin and sequence number:
//
//   - Start is what it began after. Two regions that make the subscription keep what both began after.
//   - Acks is what consumers have acked since. Regions merge it by union.
//   - Epoch orders the seeks and unsubscribes, each of which replaces both. The latest wins.
//
// A region acks only messages that it has held itself. So a placeholder, or a message that a policy has dropped, leaves
// an ack hole, which is closed once every region has reported that its cursor has passed that number.
package progress

import (
	"cmp"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/geminga-mq/geminga/internal/hlc"
	"github.com/geminga-mq/geminga/internal/stored"
	"github.com/geminga-mq/geminga/replicator/internal/codec"
	"github.com/geminga-mq/geminga/storage"
)

// Phase says what began an epoch.
type Phase byte

const (
	// Running follows a seek, or with no stamp the first creation.
	Running Phase = iota
	// Stopped leaves each region with a subscription of its own.
	Stopped
	// Unsubscribed removes the subscription wherever it has nothing unseen to deliver.
	Unsubscribed
	// Renewed follows the end that has the same stamp. Regions that renew one end thus meet in one epoch.
	Renewed
)

// Epoch is the time between two seeks or unsubscribes, in which acks only accumulate.
type Epoch struct {
	Stamp hlc.Stamp
	Phase Phase
}

func (e Epoch) Compare(other Epoch) int {
	return cmp.Or(e.Stamp.Compare(other.Stamp), cmp.Compare(e.Phase, other.Phase))
}

// Ended reports whether the subscription is no longer replicated.
func (e Epoch) Ended() bool { return e.Phase == Stopped || e.Phase == Unsubscribed }

// State is a subscription's state or, unless Full is set, only some of its Acks.
type State struct {
	Epoch Epoch
	Full  bool
	// Created is when somebody last asked for the subscription to be made.
	Created hlc.Stamp
	// EndedBy is the log in which it was ended.
	EndedBy     storage.Origin
	Start, Acks storage.SequenceSet
	// Partitions, on a topic's first partition, is how many of them are known to have this subscription or its end. It is zero elsewhere.
	Partitions int
	// Attributes accompany a full state on its way to another region or partition. The cursor keeps and merges them.
	Attributes *storage.Attributes
}

// ForAddedPartition returns the state for a partition that this one does not cover: the same end, or else the subscription from the earliest message.
func (s *State) ForAddedPartition() *State {
	if s.Epoch.Ended() {
		return &State{Epoch: s.Epoch, Full: true, EndedBy: s.EndedBy}
	}
	return &State{Full: true, Created: s.Created}
}

// fewerPartitions returns the lower of two counts, of which zero is unknown.
func fewerPartitions(a, b int) int { return min(cmp.Or(a, b), cmp.Or(b, a)) }

// Done returns all that the subscription will not deliver.
func (s *State) Done() storage.SequenceSet { return s.Start.With(s.Acks) }

// WithoutAcks returns the state as it would be had no consumer acked an origin's numbers from first to last.
// Acks also move Start, so it loses them too. The result shares memory with s.
func (s *State) WithoutAcks(origin storage.Origin, first, last uint64) *State {
	rest := *s
	rest.Start = s.Start.Without(s.Acks, origin, first, last)
	rest.Acks = s.Acks.Without(s.Acks, origin, first, last)
	return &rest
}

// lacks reports whether there is anything among some numbers that the state is not done with.
func (s *State) lacks(numbers storage.SequenceSet) bool { return !numbers.Beyond(s.Done()).Empty() }

// epochAgainst returns the epoch that s counts as beside another state. An end does not take
// away a subscription that was made after it, by a region which had not heard of it or had forgotten.
func (s *State) epochAgainst(other *State) Epoch {
	if end := other.Epoch; end.Ended() && !s.Epoch.Ended() && s.Epoch.Compare(end) < 0 && s.Created.Compare(end.Stamp) > 0 {
		return Epoch{Stamp: end.Stamp, Phase: Renewed}
	}
	return s.Epoch
}

// stamp returns a clock reading that is later than any in the state, whatever the wall clock says.
func (s *State) stamp(region string, now time.Time) hlc.Stamp {
	clock := hlc.New(region, func() time.Time { return now })
	clock.Observe(s.Epoch.Stamp)
	clock.Observe(s.Created)
	return clock.Now()
}

// before returns the Start of a subscription that is moved to a position. It leaves out the sequence numbers that this
// region has never had a message for, unless the subscription was done with them already.
func (s *State) before(p storage.GlobalPosition) storage.SequenceSet {
	return s.Done().Common(storage.SequencesThrough(p.Through)).With(p.Seen)
}

func later(a, b hlc.Stamp) hlc.Stamp { return slices.MaxFunc([]hlc.Stamp{a, b}, hlc.Stamp.Compare) }

// A state is the same on disk and on a link. Numbers are varints, and texts and lists have their length before them.
//
//	state:    u8 version | u8 phase | stamp | u8 full | acks |
//	          if full: created | ended by (origin) | start | unless zero and last: partitions | if any: attributes, in JSON
//	stamp:    milliseconds | counter | region
//	response: u8 version | update id | u8 outcome | refusal | passed (origin, sequence number) | peers
//	origin:   region | incarnation
var format = stored.Format{Name: "state of a replicated subscription", Version: 1}

func (s *State) Append(dst []byte) []byte {
	dst = appendStamp(append(dst, byte(format.Version), byte(s.Epoch.Phase)), s.Epoch.Stamp)
	if !s.Full {
		return s.Acks.Append(append(dst, 0))
	}
	dst = appendStamp(s.Acks.Append(append(dst, 1)), s.Created)
	dst = s.Start.Append(codec.AppendOrigin(dst, s.EndedBy))
	if s.Partitions > 0 || s.Attributes != nil {
		dst = stored.AppendInt(dst, int64(s.Partitions))
	}
	if s.Attributes != nil {
		attributes, _ := json.Marshal(s.Attributes) // it has only texts and numbers
		dst = stored.AppendBytes(dst, attributes)
	}
	return dst
}

func Decode(data []byte) (*State, error) {
	f := stored.Read(data)
	err := format.Check(int(f.Byte()))
	if err != nil {
		return nil, err
	}
	s := &State{Epoch: Epoch{Phase: Phase(f.Byte()), Stamp: readStamp(&f)}, Full: f.Byte() != 0}
	s.Acks, err = storage.ReadSequenceSet(&f)
	if err == nil && s.Full {
		s.Created, s.EndedBy = readStamp(&f), codec.ReadOrigin(&f)
		s.Start, err = storage.ReadSequenceSet(&f)
	}
	if err == nil && s.Full && len(f.Rest()) > 0 {
		s.Partitions, err = int(min(f.Uint(), math.MaxInt32)), f.Err()
	}
	if err == nil && s.Full && len(f.Rest()) > 0 {
		err = json.Unmarshal(f.Bytes(), &s.Attributes)
	}
	if err == nil && s.Epoch.Phase > Renewed {
		err = fmt.Errorf("it is in phase %d", s.Epoch.Phase)
	}
	if err != nil {
		return nil, fmt.Errorf("the %s is damaged: %w", format.Name, err)
	}
	return s, nil
}

func (r *Response) Append(dst []byte) []byte {
	dst = binary.AppendUvarint(append(dst, byte(format.Version)), r.UpdateID)
	dst = stored.AppendBytes(append(dst, byte(r.Outcome)), r.Refusal)
	return stored.AppendList(codec.AppendMarks(dst, r.Passed), r.Peers, stored.AppendBytes)
}

func DecodeResponse(data []byte) (Response, error) {
	f := stored.Read(data)
	if err := format.Check(int(f.Byte())); err != nil {
		return Response{}, err
	}
	r := Response{UpdateID: f.Uint(), Outcome: Outcome(f.Byte()), Refusal: f.Text(), Passed: codec.ReadMarks(&f)}
	r.Peers = stored.ReadList(&f, f.Text)
	err := f.Err()
	if err == nil && r.Outcome > Refused {
		err = fmt.Errorf("its outcome is %d", r.Outcome)
	}
	if err != nil {
		return Response{}, fmt.Errorf("the receipt for a %s is damaged: %w", format.Name, err)
	}
	return r, nil
}

func appendStamp(dst []byte, s hlc.Stamp) []byte {
	return stored.AppendBytes(stored.AppendInt(stored.AppendInt(dst, s.Millis), int64(s.Counter)), s.Region)
}

func readStamp(f *stored.Fields) hlc.Stamp {
	return hlc.Stamp{Millis: f.Int(), Counter: uint32(f.Uint()), Region: f.Text()}
}
