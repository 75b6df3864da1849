package wire

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io"
	"math/rand/v2"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/geminga-mq/geminga/internal/wire/pb"
)

// choppy returns its bytes in pieces of random size.
type choppy struct {
	io.Reader
	random *rand.Rand
}

func (c choppy) Read(b []byte) (int, error) {
	return c.Reader.Read(b[:min(len(b), 1+c.random.IntN(1<<c.random.IntN(18)))])
}

func TestReaderFindsFramesHoweverTheyArrive(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		sizes := rapid.SliceOfN(rapid.OneOf(rapid.IntRange(0, 100), rapid.IntRange(idleSize-30, idleSize), rapid.IntRange(busySize-30, 5*busySize)), 0, 12).Draw(t, "sizes")
		var stream []byte
		for i, size := range sizes {
			stream = AppendFrame(stream, pb.Kind_SEND, &pb.Send{Sequence: new(uint64(i))}, bytes.Repeat([]byte{byte(i)}, size))
		}
		reader := NewReader(choppy{bytes.NewReader(stream), rand.New(rand.NewPCG(u64.Draw(t, "seed"), 0))}, 1<<20)
		for i, size := range sizes {
			frame, err := reader.Next()
			if err != nil {
				t.Fatal(err)
			}
			send, err := ParseSend(frame.Body)
			if err != nil || frame.Kind != pb.Kind_SEND || send.Sequence != uint64(i) || !bytes.Equal(frame.Message, bytes.Repeat([]byte{byte(i)}, size)) {
				t.Fatalf("frame %d differs: %v %+v, %v", i, frame.Kind, send, err)
			}
		}
		if _, err := reader.Next(); !errors.Is(err, io.EOF) || reader.large != nil {
			t.Fatalf("at the end: %v, and large is %t", err, reader.large != nil)
		}
	})
}

func TestClaimedSizeTakesNoMemory(t *testing.T) {
	reader := NewReader(bytes.NewReader(append(binary.BigEndian.AppendUint32(nil, 1<<30), "a few bytes"...)), 1<<30)
	if _, err := reader.Next(); !errors.Is(err, io.ErrUnexpectedEOF) || len(reader.buf) != idleSize || reader.large != nil {
		t.Errorf("got %v with a buffer of %d bytes", err, len(reader.buf))
	}
}

func TestReaderIsSmallAgainAfterAPing(t *testing.T) {
	stream := AppendFrame(nil, pb.Kind_SEND, &pb.Send{}, make([]byte, 2*idleSize))
	reader := NewReader(bytes.NewReader(AppendFrame(stream, pb.Kind_PING, nil, nil)), 1<<20)
	for _, want := range []int{busySize, idleSize} {
		if _, err := reader.Next(); err != nil || len(reader.buf) != want {
			t.Fatalf("got %v with a buffer of %d bytes, want %d", err, len(reader.buf), want)
		}
	}
}

func TestLargeFrameIsAdmittedBeforeItTakesMemory(t *testing.T) {
	stream := AppendFrame(nil, pb.Kind_SEND, &pb.Send{Producer: new(uint64(7))}, make([]byte, 1<<19))
	reader, refusal := NewReader(bytes.NewReader(stream), 1<<20), errors.New("no room")
	reader.Admit = func(head Frame, size int) error {
		if send, err := ParseSend(head.Body); err != nil || send.Producer != 7 || size != len(stream)-4 {
			t.Errorf("asked about %d bytes of %+v, %v", size, send, err)
		}
		return refusal
	}
	if _, err := reader.Next(); !errors.Is(err, refusal) || reader.large != nil {
		t.Errorf("got %v, and large is %t", err, reader.large != nil)
	}
}

func TestReaderRefusesBadFrames(t *testing.T) {
	for name, c := range map[string]struct {
		stream string
		want   error
	}{
		"above the limit":    {"\x00\x00\x04\x01", ErrTooLarge},
		"the largest size":   {"\xff\xff\xff\xff", ErrTooLarge},
		"empty":              {"\x00\x00\x00\x00", ErrMalformed},
		"command too long":   {"\x00\x00\x00\x05\xff\xff\xff\xff\x08", ErrMalformed},
		"no type":            {"\x00\x00\x00\x04\x00\x00\x00\x00", ErrMalformed},
		"no body":            {"\x00\x00\x00\x06\x00\x00\x00\x02\x08\x06", ErrMalformed},
		"another one's body": {"\x00\x00\x00\x08\x00\x00\x00\x04\x08\x06\x2a\x00", ErrMalformed},
		"body before type":   {"\x00\x00\x00\x08\x00\x00\x00\x04\x32\x00\x08\x06", nil},
		"a bare ping":        {"\x00\x00\x00\x06\x00\x00\x00\x02\x08\x12", nil},
	} {
		if _, err := NewReader(bytes.NewReader([]byte(c.stream)), 1024).Next(); !errors.Is(err, c.want) {
			t.Errorf("%s: got %v, want %v", name, err, c.want)
		}
	}
}

// FuzzFrame checks that no input makes a parser panic.
func FuzzFrame(f *testing.F) {
	message := messageOf(f, &pb.Metadata{Producer: new("p"), Sequence: new(uint64(1)), PublishTime: new(int64(1))}, []byte("payload"))
	f.Add(AppendFrame(nil, pb.Kind_SEND, &pb.Send{Producer: new(uint64(1))}, message)[4:])
	f.Add(AppendFrame(nil, pb.Kind_ACK, &pb.Ack{Ids: []*pb.ID{{Remaining: []uint64{1}}}}, nil)[4:])
	f.Fuzz(func(_ *testing.T, b []byte) {
		frame, _ := ParseFrame(b)
		_, _ = ParseSend(frame.Body)
		_, _ = ParseFlow(frame.Body)
		_ = new(Ack).Parse(frame.Body)
		_, _ = ScanMetadata(frame.Message)
		_, _ = AppendReplicated(nil, AppendChecksummed(nil, frame.Message), "eu")
	})
}

func TestAnotherProtocolIsNamed(t *testing.T) {
	for opening, want := range map[string]string{"GET / HTTP/1.1": "like HTTP", "\x16\x03\x01\x05\xc0": "like TLS"} {
		if _, err := NewReader(strings.NewReader(opening), 1024).Next(); !errors.Is(err, ErrTooLarge) || !strings.Contains(err.Error(), want) {
			t.Errorf("%q gave %v, want %q", opening, err, want)
		}
	}
}

func TestReaderCopiesFramesAsTheyCame(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		sizes := rapid.SliceOfN(rapid.OneOf(rapid.IntRange(0, 2*idleSize), rapid.IntRange(busySize-30, busySize), rapid.IntRange(busySize, 5*busySize)), 0, 12).Draw(t, "sizes")
		var frames [][]byte
		for i, size := range sizes {
			frames = append(frames, AppendFrame(nil, pb.Kind_SEND, &pb.Send{Sequence: new(uint64(i))}, bytes.Repeat([]byte{byte(i)}, size)))
		}
		reader := NewReader(choppy{bytes.NewReader(bytes.Join(frames, nil)), rand.New(rand.NewPCG(u64.Draw(t, "seed"), 0))}, 1<<20)
		reader.Streams = func(Frame) bool { return rapid.Bool().Draw(t, "streams") }
		for i, want := range frames {
			frame, err := reader.Next()
			if err != nil || frame.Kind != pb.Kind_SEND || reader.IsStreaming() && reader.large != nil {
				t.Fatalf("frame %d is a %v, and has a buffer of its own: %t; %v", i, frame.Kind, reader.large != nil, err)
			}
			var copied bytes.Buffer
			if rapid.Bool().Draw(t, "skipped") {
				err, want = reader.SkipFrame(), nil
			} else {
				err = reader.CopyFrame(&copied)
			}
			if err != nil || !bytes.Equal(copied.Bytes(), want) {
				t.Fatalf("frame %d came out as %d bytes, not %d: %v", i, copied.Len(), len(want), err)
			}
		}
		if _, err := reader.Next(); !errors.Is(err, io.EOF) {
			t.Fatalf("at the end: %v", err)
		}
	})
}
