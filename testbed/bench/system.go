package main

import (
	"context"
	"fmt"
	"time"

	"github.com/geminga-mq/geminga/testbed/internal/jvm"
	"github.com/geminga-mq/geminga/testbed/internal/load"
)

// A mode is one way for a client to publish.
type mode string

const (
	batched     mode = "batched" // the client fills batches
	async       mode = "async"   // many messages in flight, each on its own
	fastBatch   mode = "fast"    // JetStream's fast batch
	atomicBatch mode = "atomic"  // JetStream's atomic batch
	prompt      mode = "prompt"  // many in flight, and none held back for more than a millisecond
	inRuns      mode = "runs"    // batched, and each topic in turn gets a whole batch
	single      mode = "single"  // each message waits for its receipt
)

// bulkModes are those of which a system may have several.
var bulkModes = []mode{batched, async, fastBatch, atomicBatch}

// sending is how a client publishes.
type sending struct {
	mode mode
	// window is how many messages may be in flight. If zero, each system has the one that suits it.
	window int
}

// A shape is the servers that a case needs. Each node of a region keeps a copy of every message.
// The zero shape is for a case that needs none, or starts its own.
type shape struct {
	regions, nodes int
	rtt            time.Duration
	tls            bool   // between the client and the server
	setting        string // an environment variable for Geminga's nodes, which otherwise have the defaults
}

var (
	oneNode      = shape{regions: 1, nodes: 1}
	threeNodes   = shape{regions: 1, nodes: 3}
	twoRegions   = shape{regions: 2, nodes: 1, rtt: 80 * time.Millisecond}
	threeRegions = shape{regions: 3, nodes: 1, rtt: twoRegions.rtt}
	oneNodeTLS   = shape{regions: 1, nodes: 1, tls: true}
)

func (s shape) String() string {
	if s.tls {
		return fmt.Sprintf("%dx%d-tls", s.regions, s.nodes)
	}
	return fmt.Sprintf("%dx%d", s.regions, s.nodes)
}

// A system is a broker with one set of settings.
type system struct {
	name, title string
	modes       []mode // to publish in bulk
	filling     mode   // the fastest of them, for the cases that measure something else
	jvm         bool
	// install returns the program or class path that start is given, and what tells this build from others.
	install func(context.Context, options) (program, build string, err error)
	start   func(ctx context.Context, program, dir string, s shape) (server, error)
}

const (
	ours            = "geminga"
	jetStream       = "jetstream"
	jetStreamSynced = "jetstream-synced"
	kafka           = "kafka"
	kafkaFlushed    = "kafka-flushed"
	apachePulsar    = "pulsar"
	bareDisk        = "disk"
)

func allSystems() []*system {
	installKafka, installPulsar := mavenInstaller("Apache Kafka", kafkaJars), mavenInstaller("Apache Pulsar", jvm.PulsarJars)
	return []*system{
		{name: ours, title: "Geminga", modes: []mode{batched}, filling: batched, install: installGeminga, start: startGeminga},
		{name: jetStream, title: "JetStream, default", modes: []mode{async, fastBatch, atomicBatch}, filling: fastBatch, install: installNATS, start: natsStarter(false)},
		{name: jetStreamSynced, title: "JetStream, synced", modes: []mode{async, fastBatch, atomicBatch}, filling: atomicBatch, install: installNATS, start: natsStarter(true)},
		{name: kafka, title: "Kafka, default", modes: []mode{batched}, filling: batched, jvm: true, install: installKafka, start: kafkaStarter(false)},
		{name: kafkaFlushed, title: "Kafka, flush per write", modes: []mode{batched}, filling: batched, jvm: true, install: installKafka, start: kafkaStarter(true)},
		{name: apachePulsar, title: "Pulsar", modes: []mode{batched}, filling: batched, jvm: true, install: installPulsar, start: startPulsar},
		{name: bareDisk, title: "The disk alone"},
	}
}

// A server is a running system with a client attached. Messages are published in its first region, and consumed in
// its last. A topic has one durable subscription.
type server interface {
	create(ctx context.Context, topics []string) error
	remove(ctx context.Context, topics []string) error
	sender(ctx context.Context, topics []string, how sending) (load.Sender, error)
	// consume hands every message to receive and acks it, until stop is called.
	consume(ctx context.Context, topics []string, receive func([]byte), fail func(error)) (stop func(), err error)
	// stored asks the server how many messages it has taken.
	stored(ctx context.Context, topic string) (int64, error)
	// unacked asks the server what the subscription has yet to ack, in any unit.
	unacked(ctx context.Context, topic string) (int64, error)
	pids() []int
	close()
}

// A restarter can be made to forget whatever it has cached.
type restarter interface {
	// restart stops the servers, calls between, and starts them again.
	restart(ctx context.Context, between func() error) error
}

// A replicator is a server of two regions.
type replicator interface {
	// holdBack keeps a topic that was just created from reaching the second region, until release.
	holdBack(ctx context.Context, topic string) (release func() error, err error)
	// arrived asks the second region how many messages it has stored.
	arrived(ctx context.Context, topic string) (int64, error)
}
