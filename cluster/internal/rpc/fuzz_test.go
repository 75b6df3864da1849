package rpc

import (
	"bufio"
	"bytes"
	"testing"

	"github.com/geminga-mq/geminga/internal/fuzztest"
)

func FuzzHeader(f *testing.F) {
	f.Add([]byte("\x00\x00\x00\x02\x00\x00\x00\x00\x00\x00\x00\x07\x04callhi"))
	f.Add([]byte("\xff\xff\xff\xff\x00\x00\x00\x00\x00\x00\x00\x07\xff"))
	f.Fuzz(func(t *testing.T, data []byte) {
		h, ok := fuzztest.Decode(t, data, func(data []byte) (header, error) { return readHeader(bufio.NewReader(bytes.NewReader(data))) })
		if !ok {
			return
		}
		if h.size < 0 || h.size > maxBody {
			t.Fatalf("a body of %d bytes would be read", h.size)
		}
		if start := headerSize + len(h.label); h.size <= len(data)-start {
			out := newOutbox()
			out.put(h.id, h.label, [][]byte{data[start : start+h.size]})
			if sent := bytes.Join(append(out.buffers, out.small[out.placed:]), nil); !bytes.HasPrefix(data, sent) {
				t.Fatalf("%+v is sent as %q", h, sent)
			}
		}
	})
}
