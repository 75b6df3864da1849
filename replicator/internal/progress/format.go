package progress

import (
	"encoding/binary"
	"fmt"
	"math"

	"github.com/geminga-mq/geminga/internal/hlc"
	"github.com/geminga-mq/geminga/internal/stored"
	"github.com/geminga-mq/geminga/storage"
)

// A state is the same on disk and on a link. Numbers are varints, and texts and lists have their length before them.
//
//	state:    u8 version | u8 phase | stamp | u8 full | acks |
//	          if full: created | ended by (origin) | start | unless zero: partitions
//	stamp:    milliseconds | counter | region
//	response: u8 version | update id | u8 outcome | refusal | passed (origin, sequence number) | peers
//	origin:   region | incarnation
var format = stored.Format{Name: "state of a replicated subscription", Version: 1}

// Append encodes the state.
func (s *State) Append(dst []byte) []byte {
	dst = appendStamp(append(dst, byte(format.Version), byte(s.Epoch.Phase)), s.Epoch.Stamp)
	if !s.Full {
		return s.Acks.Append(append(dst, 0))
	}
	dst = appendStamp(s.Acks.Append(append(dst, 1)), s.Created)
	dst = s.Start.Append(appendOrigin(dst, s.EndedBy))
	if s.Partitions > 0 {
		dst = stored.AppendInt(dst, int64(s.Partitions))
	}
	return dst
}

// Decode reads what State.Append wrote.
func Decode(data []byte) (*State, error) {
	f := stored.Read(data)
	err := format.Check(int(f.Byte()))
	if err != nil {
		return nil, err
	}
	s := &State{Epoch: Epoch{Phase: Phase(f.Byte()), Stamp: readStamp(&f)}, Full: f.Byte() != 0}
	s.Acks, err = storage.ReadSequenceSet(&f)
	if err == nil && s.Full {
		s.Created, s.EndedBy = readStamp(&f), readOrigin(&f)
		s.Start, err = storage.ReadSequenceSet(&f)
	}
	if err == nil && s.Full && len(f.Rest()) > 0 {
		s.Partitions, err = int(min(f.Uint(), math.MaxInt32)), f.Err()
	}
	if err == nil && s.Epoch.Phase > Renewed {
		err = fmt.Errorf("it is in phase %d", s.Epoch.Phase)
	}
	if err != nil {
		return nil, fmt.Errorf("the %s is damaged: %w", format.Name, err)
	}
	return s, nil
}

// Append encodes the response.
func (r *Response) Append(dst []byte) []byte {
	dst = binary.AppendUvarint(append(dst, byte(format.Version)), r.UpdateID)
	dst = stored.AppendInt(stored.AppendBytes(append(dst, byte(r.Outcome)), r.Refusal), int64(len(r.Passed)))
	for origin, number := range r.Passed {
		dst = binary.AppendUvarint(appendOrigin(dst, origin), number)
	}
	dst = stored.AppendInt(dst, int64(len(r.Peers)))
	for _, region := range r.Peers {
		dst = stored.AppendBytes(dst, region)
	}
	return dst
}

// DecodeResponse reads what Response.Append wrote.
func DecodeResponse(data []byte) (Response, error) {
	f := stored.Read(data)
	if err := format.Check(int(f.Byte())); err != nil {
		return Response{}, err
	}
	r := Response{UpdateID: f.Uint(), Outcome: Outcome(f.Byte()), Refusal: f.Text(), Passed: storage.Marks{}}
	for range f.Count() {
		origin := readOrigin(&f)
		r.Passed[origin] = f.Uint()
	}
	for range f.Count() {
		r.Peers = append(r.Peers, f.Text())
	}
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

func appendOrigin(dst []byte, o storage.Origin) []byte {
	return binary.AppendUvarint(stored.AppendBytes(dst, o.Region), o.Incarnation)
}

func readOrigin(f *stored.Fields) storage.Origin {
	return storage.Origin{Region: f.Text(), Incarnation: f.Uint()}
}
