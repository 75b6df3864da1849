// Package messagecmd has the commands produce and consume, which move lines of text with the stock Pulsar client.
// Produce succeeds only when every line has a receipt, and consume acknowledges only what it has written.
package messagecmd

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/apache/pulsar-client-go/pulsar"
	"github.com/apache/pulsar-client-go/pulsar/log"
	"github.com/spf13/cobra"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/geminga-mq/geminga/cmd/geminga/internal/cli"
	"github.com/geminga-mq/geminga/cmd/geminga/internal/nodeclient"
	"github.com/geminga-mq/geminga/internal/tasks"
)

// maxPending lets several batches of short lines share a sync. The client bounds their bytes itself.
const maxPending = 20_000

func Produce() *cobra.Command {
	var template pulsar.ProducerMessage
	cmd := &cobra.Command{
		Use:   "produce TOPIC",
		Short: "Publish each line of standard input as a message",
		Long: `Publish each line of standard input as a message.

It exits 0 only once every message has a receipt, which means that it is on disk.
TOPIC is a name in public/default, tenant/namespace/name, or persistent://tenant/namespace/name.`,
		Example: `  echo hello | geminga produce public/global/hello
  geminga produce public/global/orders --key eu --property source=import < orders.jsonl
  echo secret | geminga produce public/global/hello --disable-replication`,
	}
	node := nodeclient.New(cmd)
	flags := cmd.Flags()
	flags.StringVarP(&template.Key, "key", "k", "", "`key` for every message")
	properties := flags.StringArrayP("property", "p", nil, "property for every message, as `name=value`; may be repeated")
	regions := flags.String("replicate-to", "", "copy the messages only to these `regions`, separated by commas")
	flags.BoolVar(&template.DisableReplication, "disable-replication", false, "keep the messages in this region")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		topic, err := cli.TopicArgument(cmd, args)
		if err != nil {
			return err
		}
		template.Properties, err = parseProperties(*properties)
		if err != nil {
			return err
		}
		if cmd.Flags().Changed("replicate-to") {
			if template.DisableReplication {
				return cli.Usagef("--replicate-to and --disable-replication contradict each other")
			}
			template.ReplicationClusters, err = cli.ParseRegions("--replicate-to", *regions)
			if err != nil {
				return err
			}
		}

		client, err := node.Connect(cmd.Context(), log.DefaultNopLogger())
		if err != nil {
			return err
		}
		defer nodeclient.Disconnect(client)
		if err := node.CheckRegions(cmd.Context(), topic.Namespace, template.ReplicationClusters); err != nil {
			return err
		}
		create := func() (pulsar.Producer, error) {
			return client.CreateProducer(pulsar.ProducerOptions{Topic: topic.String(), SendTimeout: node.Timeout, MaxPendingMessages: maxPending})
		}
		producer, err := nodeclient.CallWithTimeout(cmd.Context(), node.Timeout, create)
		if err != nil {
			return fmt.Errorf("cannot publish to %s: %s", topic, nodeclient.Explain(err))
		}
		err = publishLines(cmd.Context(), producer, template, cmd.InOrStdin())
		// The client keeps to itself why a producer is not taken back, but tells why a new one is refused.
		if errors.Is(err, nodeclient.ErrNoReceipt) {
			if _, refused := nodeclient.CallWithTimeout(cmd.Context(), nodeclient.ProbeTimeout, create); refused != nil && nodeclient.FromServer(refused) {
				return fmt.Errorf("%w; it now refuses producers: %s", err, nodeclient.Explain(refused))
			}
		}
		return err
	}
	return cmd
}

func parseProperties(pairs []string) (map[string]string, error) {
	properties := map[string]string{}
	for _, pair := range pairs {
		name, value, ok := strings.Cut(pair, "=")
		if !ok || name == "" {
			return nil, cli.Usagef("--property takes name=value, not %q", pair)
		}
		properties[name] = value
	}
	return properties, nil
}

// sender is the part of a producer that publishLines needs.
type sender interface {
	SendAsync(context.Context, *pulsar.ProducerMessage, func(pulsar.MessageID, *pulsar.ProducerMessage, error))
}

// publishLines stops reading at the first failure, and returns once every line sent has an outcome.
func publishLines(ctx context.Context, producer sender, template pulsar.ProducerMessage, input io.Reader) error {
	reading, stop := context.WithCancel(ctx)
	defer stop()
	var (
		pending  sync.WaitGroup
		receipts atomic.Int64
		mu       sync.Mutex
		failed   int // the lowest line that failed
		failure  error
	)
	fail := func(number int, err error) {
		mu.Lock()
		defer mu.Unlock()
		if failure == nil || number < failed {
			failed, failure = number, err
		}
		stop()
	}

	queue, complete := readAhead(reading, input), false
	for number := 1; reading.Err() == nil && !complete; number++ {
		select {
		case <-reading.Done():
		case line, more := <-queue:
			complete = !more
			if complete {
				break
			}
			if line.err != nil {
				fail(number, line.err)
				break
			}
			message := template
			message.Payload = line.text
			pending.Add(1)
			producer.SendAsync(context.WithoutCancel(ctx), &message, func(_ pulsar.MessageID, _ *pulsar.ProducerMessage, err error) {
				defer pending.Done()
				if err != nil {
					fail(number, nodeclient.ExplainSend(err, len(line.text)))
				} else {
					receipts.Add(1)
				}
			})
		}
	}
	pending.Wait()

	switch {
	case failure != nil:
		return fmt.Errorf("line %d has no receipt: %w (lines with a receipt: %d)", failed, failure, receipts.Load())
	case !complete:
		return fmt.Errorf("interrupted before the end of the input (lines with a receipt: %d)", receipts.Load())
	}
	return nil
}

type line struct {
	text []byte
	err  error
}

// maxLine is above any message that a node can be set to take. It keeps input with no line ends from filling memory.
const maxLine = 33 << 20

// readAhead gives each line without its LF or CRLF. It reads on a goroutine of its own, because a read of standard input
// cannot be interrupted, and closes the channel only at the end of the input.
func readAhead(ctx context.Context, input io.Reader) <-chan line {
	queue := make(chan line, 4)
	go func() {
		scanner := bufio.NewScanner(withoutBOM(input))
		scanner.Buffer(make([]byte, 64<<10), maxLine)
		for scanner.Scan() || scanner.Err() != nil {
			// After a failed read, the last line may be only a part, so its error counts.
			next := line{bytes.Clone(scanner.Bytes()), scanner.Err()}
			if errors.Is(next.err, bufio.ErrTooLong) {
				next.err = fmt.Errorf("it is longer than %d MiB", maxLine>>20)
			}
			if !tasks.Send(ctx, queue, next) || next.err != nil || ctx.Err() != nil {
				return
			}
		}
		close(queue)
	}()
	return queue
}

// withoutBOM drops a byte order mark, and turns the UTF-16 that one announces into UTF-8. Other input passes as it is.
func withoutBOM(input io.Reader) io.Reader {
	buffered := bufio.NewReader(input)
	// The decoder waits for three bytes, which a short line typed at a terminal does not have.
	if first, err := buffered.Peek(1); errors.Is(err, io.EOF) {
		return bytes.NewReader(nil) // a terminal says so only once
	} else if err != nil || first[0] < 0xef {
		return buffered
	}
	return transform.NewReader(buffered, unicode.BOMOverride(transform.Nop))
}
