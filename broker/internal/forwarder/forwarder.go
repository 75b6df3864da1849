// Package forwarder carries the messages of non-persistent topics between regions, each at most once. Any node there
// takes them, and passes them to the topic's owner. A datagram is one of:
//
//	u8 version | u8 0 | topic | message
//	u8 version | u8 1 | bytes sent so far     a probe
//	u8 version | u8 2 | the same number       its echo: nothing before it is still on the link
package forwarder

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/geminga-mq/geminga/geo"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/stored"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/internal/wire"
)

const (
	forwardedMessage = iota
	forwardProbe
	forwardEcho

	// forwardWindow leaves the rest of a slow link's queue to the topics that must not lose messages.
	forwardWindow = 8 << 20
	probeBytes    = forwardWindow / 8
	probePause    = 100 * time.Millisecond

	// What has arrived and is not yet with its topic is bounded by both.
	maxInbound, maxInboundBytes = 8192, 16 << 20
	// A lookup that waits for a takeover holds up all inbound messages.
	inboundTimeout = time.Second
)

var forwardFormat = stored.Format{Name: "forwarded message", Version: 1}

type Topics interface {
	// DeliverForwarded gives a message to its topic, and reports false if that is not loaded here.
	DeliverForwarded(name names.Topic, message []byte) bool
	// OwnerElsewhere returns the node that owns a topic, if the region serves it and that is another node.
	OwnerElsewhere(context.Context, names.Topic) (node string, elsewhere bool)
}

// Forwarder is one node's end of the exchange.
type Forwarder struct {
	links  *geo.Links
	topics Topics
	tasks  *tasks.Group

	inbound      chan inboundMessage
	inboundBytes atomic.Int64

	mu    sync.Mutex
	flows map[string]*forwardFlow // by region
}

// forwardFlow counts the bytes that were sent to a region.
type forwardFlow struct {
	sent, probed, echoed int64
	probedAt             time.Time
}

type inboundMessage struct {
	from           string
	topic, message []byte
}

func (a inboundMessage) size() int64 { return int64(len(a.topic) + len(a.message)) }

// Start takes messages from other regions, until Close.
func Start(links *geo.Links, topics Topics) *Forwarder {
	f := &Forwarder{
		links: links, topics: topics, tasks: tasks.NewGroup(),
		inbound: make(chan inboundMessage, maxInbound), flows: map[string]*forwardFlow{},
	}
	f.tasks.OnStop(links.Handle(geo.NonPersistentService, f.receive))
	f.tasks.Go(func(ctx context.Context) {
		for {
			select {
			case a := <-f.inbound:
				f.route(ctx, a)
				f.inboundBytes.Add(-a.size())
			case <-ctx.Done():
				return
			}
		}
	})
	return f
}

// Close drops what has arrived and is not yet delivered.
func (f *Forwarder) Close() { f.tasks.Stop() }

func forwardDatagram(kind byte) []byte { return []byte{byte(forwardFormat.Version), kind} }

func forwarded(topic names.Topic, message []byte) []byte {
	return append(stored.AppendBytes(forwardDatagram(forwardedMessage), topic.String()), message...)
}

// Send copies a message to a region, unless the link is down or behind. It does not block.
func (f *Forwarder) Send(region string, topic names.Topic, message []byte) {
	to := geo.Address{Region: region}
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.flows[region] == nil {
		f.flows[region] = &forwardFlow{}
	}
	w := f.flows[region]
	full := w.sent-w.echoed >= forwardWindow
	if !full {
		if datagram := forwarded(topic, message); f.links.Send(to, geo.NonPersistentService, datagram) {
			w.sent += int64(len(datagram))
		}
	}
	// A probe or its echo may be lost, so a full window asks again.
	if w.sent-w.probed >= probeBytes || full && time.Since(w.probedAt) > probePause {
		w.probed, w.probedAt = w.sent, time.Now()
		f.links.Send(to, geo.NonPersistentService, stored.AppendInt(forwardDatagram(forwardProbe), w.sent))
	}
}

// receive drops what it cannot read or has no room for.
func (f *Forwarder) receive(from geo.Address, datagram []byte) {
	fields := stored.Read(datagram)
	if forwardFormat.Check(int(fields.Byte())) != nil {
		return
	}
	switch fields.Byte() {
	case forwardProbe:
		f.links.Send(from, geo.NonPersistentService, stored.AppendInt(forwardDatagram(forwardEcho), fields.Int()))
	case forwardEcho:
		f.mu.Lock()
		defer f.mu.Unlock()
		if w := f.flows[from.Region]; w != nil {
			w.echoed = max(w.echoed, min(fields.Int(), w.sent))
		}
	case forwardedMessage:
		a := inboundMessage{from: from.Region, topic: fields.Bytes(), message: fields.Rest()}
		// Handlers run one at a time, so there is still room after looking.
		if fields.Err() == nil && len(f.inbound) < maxInbound && f.inboundBytes.Load() < maxInboundBytes {
			f.inboundBytes.Add(a.size())
			f.inbound <- a
		}
	}
}

// route gives a message to its topic, or to the node that owns that. A topic that is not loaded has no consumers.
func (f *Forwarder) route(ctx context.Context, a inboundMessage) {
	name, err := names.ParseTopic(string(a.topic))
	if err != nil || name.Persistent {
		return
	}
	region := f.links.Self().Region
	passedOn := a.from == region
	if !passedOn {
		a.message, err = wire.AppendReplicated(nil, a.message, a.from)
	}
	if err != nil || f.topics.DeliverForwarded(name, a.message) || passedOn {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, inboundTimeout)
	defer cancel()
	if owner, elsewhere := f.topics.OwnerElsewhere(ctx, name); elsewhere {
		f.links.Send(geo.Address{Region: region, Node: owner}, geo.NonPersistentService, forwarded(name, a.message))
	}
}
