package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"os"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"
	"github.com/apache/pulsar-client-go/pulsar/log"
)

// produceTimed does with the Go client what Timed.java and timed.py do with theirs.
func produceTimed(ctx context.Context, given settings) error {
	receipts, err := os.Create(given["RECEIPTS"])
	if err != nil {
		return err
	}
	defer receipts.Close()
	client, err := pulsar.NewClient(pulsar.ClientOptions{URL: given["ALL_PULSAR"], Logger: log.DefaultNopLogger()})
	if err != nil {
		return err
	}
	defer client.Close()
	producer, err := client.CreateProducer(pulsar.ProducerOptions{Topic: given["TOPIC"]})
	if err != nil {
		return err
	}
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	var waiting sync.WaitGroup
	for number := 0; ctx.Err() == nil; number++ {
		if _, err := os.Stat(given["STOP"]); err == nil {
			break
		}
		sent := time.Now()
		waiting.Add(1)
		producer.SendAsync(ctx, &pulsar.ProducerMessage{Payload: []byte(strconv.Itoa(number))}, func(_ pulsar.MessageID, _ *pulsar.ProducerMessage, err error) {
			defer waiting.Done()
			if err != nil {
				fail(fmt.Errorf("the Go client's message %d: %w", number, err))
				return
			}
			fmt.Fprintln(receipts, sent.UnixMilli(), time.Now().UnixMilli())
		})
		time.Sleep(10 * time.Millisecond)
	}
	waiting.Wait() // the client's send timeout bounds it
	return context.Cause(ctx)
}

// storedOnce says why a region's own copy of a topic is not the numbers below count, in order.
func storedOnce(ctx context.Context, given settings, region, topic string, count int) error {
	url := given[strings.ToUpper(region)+"_PULSAR"]
	if owner, err := lookUp(ctx, given[strings.ToUpper(region)+"_HTTP"], topic); err != nil || owner != url {
		return errors.Join(fmt.Errorf("its lookups lead to %q", owner), err)
	}
	client, err := pulsar.NewClient(pulsar.ClientOptions{URL: url, Logger: log.DefaultNopLogger()})
	if err != nil {
		return err
	}
	defer client.Close()
	reader, err := client.CreateReader(pulsar.ReaderOptions{Topic: topic, StartMessageID: pulsar.EarliestMessageID()})
	if err != nil {
		return err
	}
	for i := 0; i < count || reader.HasNext(); i++ {
		message, err := reader.Next(ctx)
		if err != nil {
			return fmt.Errorf("it has %d of %d messages: %w", i, count, err)
		} else if got := string(message.Payload()); got != strconv.Itoa(i) || i >= count {
			return fmt.Errorf("it has message %s at place %d of %d", got, i, count)
		}
	}
	return nil
}

func lookUp(ctx context.Context, server, topic string) (string, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, server+"/lookup/v2/topic/"+strings.Replace(topic, "://", "/", 1), nil)
	if err != nil {
		return "", err
	}
	response, err := loopback.Do(request)
	if err != nil {
		return "", err
	}
	defer response.Body.Close()
	var owner struct{ BrokerURL string }
	err = json.NewDecoder(response.Body).Decode(&owner)
	return owner.BrokerURL, err
}
