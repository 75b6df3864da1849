package main

import (
	"cmp"
	"context"
	"fmt"
	"strings"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/geminga-mq/geminga/testbed/internal/load"
)

// kafkaServer is nodes that are both broker and KRaft controller. A topic has one partition, and a consumer group
// of its own name.
type kafkaServer struct {
	peerNodes
	admin *kadm.Client
}

func kafkaStarter(flushed bool) func(context.Context, string, string, shape) (server, error) {
	return func(ctx context.Context, classPath, dir string, s shape) (_ server, err error) {
		k := new(kafkaServer)
		k.peerNodes, err = newPeerNodes(dir, s.nodes)
		if err != nil {
			return nil, err
		}
		if err := k.start(ctx, classPath, flushed); err != nil {
			k.close()
			return nil, err
		}
		return k, nil
	}
}

func (k *kafkaServer) start(ctx context.Context, classPath string, flushed bool) error {
	var voters []string
	for i, node := range k.peerNodes {
		voters = append(voters, fmt.Sprintf("%d@%s", i+1, node.address(1)))
	}
	copies := len(k.peerNodes)
	err := load.Each(copies, func(i int) error {
		node := k.peerNodes[i]
		settings := []string{
			"process.roles=broker,controller", fmt.Sprint("node.id=", i+1), "controller.quorum.voters=" + strings.Join(voters, ","),
			fmt.Sprintf("listeners=PLAINTEXT://%s,CONTROLLER://%s", node.address(0), node.address(1)), "controller.listener.names=CONTROLLER",
			"log.dirs=" + node.path("data"), fmt.Sprint("min.insync.replicas=", copies/2+1),
			fmt.Sprint("offsets.topic.replication.factor=", copies), "offsets.topic.num.partitions=1", "group.initial.rebalance.delay.ms=0",
			// The default fixes socket buffers at 100 KB. This lets the kernel size them, as it does for the others.
			"socket.send.buffer.bytes=-1", "socket.receive.buffer.bytes=-1", "replica.socket.receive.buffer.bytes=-1",
		}
		if flushed {
			settings = append(settings, "log.flush.interval.messages=1")
		}
		config, err := node.configure(settings...)
		if err != nil {
			return err
		}
		_, err = output(ctx, "java", "-XX:TieredStopAtLevel=1", "-cp", classPath, "kafka.tools.StorageTool", "format", "--cluster-id", "Z2VtaW5nYS1iZW5jaG1hcg", "--config", config)
		if err != nil {
			return err
		}
		// The options are those of Kafka's own start script.
		return node.start("java", "-Xms1G", "-Xmx1G", "-XX:+UseG1GC", "-XX:MaxGCPauseMillis=20", "-XX:InitiatingHeapOccupancyPercent=35",
			"-XX:+ExplicitGCInvokesConcurrent", "-XX:MaxInlineLevel=15", "-Dlog4j2.level=WARN", "-cp", classPath, "kafka.Kafka", config)
	})
	if err != nil {
		return err
	}
	if err := k.awaitListening(ctx); err != nil {
		return err
	}
	client, err := k.client()
	if err != nil {
		return err
	}
	k.admin = kadm.NewClient(client)
	return within(ctx, startTimeout, func() error {
		cluster, err := k.admin.BrokerMetadata(ctx)
		if err == nil && len(cluster.Brokers) < copies {
			return fmt.Errorf("only %d brokers have joined", len(cluster.Brokers))
		}
		return err
	})
}

func (k *kafkaServer) client(options ...kgo.Opt) (*kgo.Client, error) {
	return kgo.NewClient(append(options, kgo.SeedBrokers(k.peerNodes[0].address(0)), kgo.MetadataMinAge(50*time.Millisecond))...)
}

func (k *kafkaServer) create(ctx context.Context, topics []string) error {
	created, err := k.admin.CreateTopics(ctx, 1, int16(len(k.peerNodes)), nil, topics...)
	if err := cmp.Or(err, created.Error()); err != nil {
		return err
	}
	// The controller answers before the brokers have heard.
	return load.Each(len(topics), func(i int) error {
		return until(ctx, func() error { _, err := k.stored(ctx, topics[i]); return err })
	})
}

func (k *kafkaServer) remove(ctx context.Context, topics []string) error {
	deleted, err := k.admin.DeleteTopics(ctx, topics...)
	return cmp.Or(err, deleted.Error())
}

type kafkaSender struct {
	client *kgo.Client
	topics []string
	next   int
	wait   bool
}

func (k *kafkaServer) sender(_ context.Context, topics []string, how sending) (load.Sender, error) {
	var linger time.Duration
	if how.mode == batched {
		linger = 10 * time.Millisecond
	}
	client, err := k.client(kgo.RequiredAcks(kgo.AllISRAcks()), kgo.ProducerLinger(linger), kgo.MaxBufferedRecords(cmp.Or(how.window, 20_000)), kgo.ProducerBatchCompression(kgo.NoCompression()))
	return &kafkaSender{client: client, topics: topics, wait: how.mode == single}, err
}

func (s *kafkaSender) Send(ctx context.Context, payload []byte, done func(error)) error {
	record := &kgo.Record{Topic: s.topics[s.next], Value: payload}
	s.next = (s.next + 1) % len(s.topics)
	if s.wait {
		done(s.client.ProduceSync(ctx, record).FirstErr())
	} else {
		s.client.Produce(ctx, record, func(_ *kgo.Record, err error) { done(err) })
	}
	return nil
}

func (s *kafkaSender) Flush(ctx context.Context) error { return s.client.Flush(ctx) }
func (s *kafkaSender) Close()                          { s.client.Close() }

// consume acks as Kafka does, by committing an offset for each fetch.
func (k *kafkaServer) consume(ctx context.Context, topics []string, receive func([]byte), fail func(error)) (func(), error) {
	client, err := k.client(kgo.ConsumeTopics(topics...), kgo.ConsumerGroup(topics[0]), kgo.DisableAutoCommit(), kgo.FetchMaxPartitionBytes(8<<20))
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithCancel(ctx)
	var reader sync.WaitGroup
	reader.Go(func() {
		for ctx.Err() == nil {
			fetches := client.PollFetches(ctx)
			fetches.EachRecord(func(record *kgo.Record) { receive(record.Value) })
			if err := cmp.Or(fetches.Err(), client.CommitUncommittedOffsets(ctx)); err != nil {
				fail(err)
				return
			}
		}
	})
	return func() {
		cancel()
		reader.Wait()
		client.Close()
	}, nil
}

func (k *kafkaServer) stored(ctx context.Context, topic string) (int64, error) {
	ends, err := k.admin.ListEndOffsets(ctx, topic)
	return ends[topic][0].Offset, cmp.Or(err, ends.Error())
}

func (k *kafkaServer) unacked(ctx context.Context, topic string) (int64, error) {
	end, endErr := k.stored(ctx, topic)
	commits, err := k.admin.FetchOffsets(ctx, topic)
	return end - commits[topic][0].At, cmp.Or(endErr, err, commits.Error())
}

func (k *kafkaServer) close() {
	if k.admin != nil {
		k.admin.Close()
	}
	k.peerNodes.close()
}
