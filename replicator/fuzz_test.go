package replicator

import (
	"bytes"
	"testing"

	"github.com/geminga-mq/geminga/geo"
	"github.com/geminga-mq/geminga/internal/fuzztest"
	"github.com/geminga-mq/geminga/storage"
)

func FuzzFrame(f *testing.F) {
	origin := storage.Origin{Region: "eu", Life: 7}
	marks := storage.Marks{origin: 3}
	h := header{topic: "t", serial: 1, sent: marks, standing: standing{
		life: 2, marks: marks, passed: marks, only: []string{"eu"}, sends: true, holes: []hole{{origin: origin, through: 2}}, wants: []storage.Origin{origin},
	}}
	f.Add((&report{header: h, refusal: "no", withheld: true, redundant: origin}).encode())
	encodeOffer := func(o *offer) []byte { return bytes.Join(o.encode(), nil) }
	f.Add(encodeOffer(&offer{header: h, from: geo.Address{Region: "eu", Node: "n"}, origin: origin, schemas: []byte{1, 1}, entries: []storage.Entry{
		{Sequence: 4, Count: 1, Audience: []string{"us"}, Data: []byte("data")}, {Kind: storage.Stub, Sequence: 5},
	}}))
	h.extended, h.earlier, h.lists = true, marks, storage.OriginLists{origin: {"eu"}}
	h.holdings = &storage.Holdings{Unneeded: marks, Missing: []storage.Span{{Origin: origin, First: 1, Last: 2}}}
	f.Add((&report{header: h, taken: marks}).encode())
	f.Add(encodeOffer(&offer{header: h, dependencies: []dependency{{from: 4, origin: origin, mark: 2}}, entries: []storage.Entry{
		{Sequence: 4, Time: 5, Stamp: 5, Producer: "p", ProducerLast: 1, Resent: true}, {Sequence: 5, Time: 5, Stamp: 7},
	}}))
	f.Fuzz(func(t *testing.T, data []byte) {
		fuzztest.RoundTrip(t, data, decodeOffer, encodeOffer)
		fuzztest.RoundTrip(t, data, decodeReport, (*report).encode)
	})
}

func FuzzLetter(f *testing.F) {
	encode := func(l *letter) []byte { return append(l.appendHeader(nil), l.body...) }
	f.Add(encode(&letter{topic: "t", subscription: "s", generation: "g", from: geo.Address{Region: "eu", Node: "n"}, flight: 3, ownList: true, body: []byte("body")}))
	f.Add(encode(&letter{}))
	f.Fuzz(func(t *testing.T, data []byte) { fuzztest.RoundTrip(t, data, decodeLetter, encode) })
}
