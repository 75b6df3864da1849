package gossip

import (
	"testing"

	"github.com/geminga-mq/geminga/internal/fuzztest"
)

func FuzzCard(f *testing.F) {
	f.Add(compress([]byte(`{"version":1,"name":"west-1","pulsar":"pulsar://west-1:6650","http":"http://west-1:8080"}`)))
	f.Add([]byte("\xff\xff\xff\x7f")) // claims 256 MiB
	f.Fuzz(func(t *testing.T, meta []byte) {
		fuzztest.RoundTrip(t, meta, func(meta []byte) (string, error) {
			card, err := decompress(meta)
			return string(card), err
		}, func(card string) []byte { return compress([]byte(card)) })
	})
}
