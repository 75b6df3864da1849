package replicator

import (
	"bytes"
	"testing"

	"github.com/geminga-mq/geminga/geo"
	"github.com/geminga-mq/geminga/internal/fuzztest"
	"github.com/geminga-mq/geminga/storage"
)

func FuzzFrame(f *testing.F) {
	origin := storage.Origin{Region: "eu", Incarnation: 7}
	marks := storage.MarkOf(origin, 3)
	h := frameHeader{topic: "t", serial: 1, sent: marks, logState: logState{
		incarnation: 2, marks: marks, gapEnds: marks, localList: []string{"eu"}, isSender: true, unavailable: []unavailableRange{{origin: origin, through: 2}}, wants: []storage.Origin{origin},
	}}
	f.Add((&appendResponse{frameHeader: h, refusal: "no", paused: true, redundant: origin}).encode())
	encodeOffer := func(o *appendRequest) []byte { return bytes.Join(o.encode(), nil) }
	f.Add(encodeOffer(&appendRequest{frameHeader: h, from: geo.Address{Region: "eu", Node: "n"}, origin: origin, schemas: []byte{1, 1}, entries: []storage.Entry{
		{Sequence: 4, Count: 1, ReplicateTo: []string{"us"}, Data: []byte("data")}, {Kind: storage.Placeholder, Sequence: 5},
	}}))
	h.isV2, h.earlierOrigins, h.lists = true, marks, storage.OriginLists{origin: {"eu"}}
	h.retentionReport = &storage.RetentionReport{Unneeded: marks, Missing: []storage.Span{{Origin: origin, First: 1, Last: 2}}}
	f.Add((&appendResponse{frameHeader: h, received: marks}).encode())
	f.Add(encodeOffer(&appendRequest{frameHeader: h, dependencies: []dependency{{from: 4, origin: origin, mark: 2}}, entries: []storage.Entry{
		{Sequence: 4, Time: 5, Stamp: 5, Producer: "p", ProducerLast: 1, Resent: true}, {Sequence: 5, Time: 5, Stamp: 7},
	}}))
	f.Fuzz(func(t *testing.T, data []byte) {
		fuzztest.RoundTrip(t, data, decodeAppendRequest, encodeOffer)
		fuzztest.RoundTrip(t, data, decodeAppendResponse, (*appendResponse).encode)
	})
}

func FuzzLetter(f *testing.F) {
	encode := func(l *ackFrame) []byte { return append(l.appendHeader(nil), l.body...) }
	f.Add(encode(&ackFrame{topic: "t", subscription: "s", generation: "g", from: geo.Address{Region: "eu", Node: "n"}, updateID: 3, hasLocalList: true, body: []byte("body")}))
	f.Add(encode(&ackFrame{}))
	f.Fuzz(func(t *testing.T, data []byte) { fuzztest.RoundTrip(t, data, decodeAckFrame, encode) })
}
