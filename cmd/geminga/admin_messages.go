package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"

	"google.golang.org/protobuf/proto"

	"github.com/geminga-mq/geminga/internal/batch"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/wire"
	"github.com/geminga-mq/geminga/internal/wire/pb"
)

// The verbs of `geminga admin` that read messages and move subscriptions.

func messageVerbs() []adminVerb {
	const t, s = topicRoute, topicRoute + "/subscription/{subscription}"
	subscription := option("subscription s", "{subscription}", subscriptionValue, "the subscription").required("audit")
	excluded := option("exclude-reset-position e", "excluded", boolValue, "leave that message itself out")
	age := func(flag string) adminOption {
		return option(flag, "{seconds}", secondsValue, "expire what is older than this")
	}
	return []adminVerb{
		verb("peek-messages TOPIC", "Show the start of a subscription's backlog", "GET "+s+"/position/", subscription,
			option("count n", "?count", intValue, "how many messages").withDefault("1")).withPerform(peekMessages),
		verb("examine-messages TOPIC", "Show an entry by its distance from either end", "GET "+t+"/examinemessage",
			option("initialPosition i", "?initialPosition", oneOf("earliest", "latest"), "earliest or latest").withDefault("latest"),
			option("messagePosition m", "?messagePosition", intValue, "the distance, from 1").withDefault("1")).withPerform(showEntry),
		verb("get-message-by-id TOPIC", "Show an entry", "GET "+t+"/ledger/{ledger}/entry/{entry}",
			option("ledgerId l", "{ledger}", intValue, "its ledger").required("12"),
			option("entryId e", "{entry}", intValue, "its place there").required("3")).withPerform(showEntry),
		verb("get-message-id TOPIC", "Show the id of the first message from a time on", "GET "+t+"/messageid/{time}",
			option("datetime d", "{time}", timestampValue, "the time").required("2026-06-28T16:53:08Z")),
		verb("last-message-id TOPIC", "Show the id of the last message", "GET "+t+"/lastMessageId"),

		verb("skip TOPIC", "Acknowledge the first entries of a backlog", "POST "+s+"/skip/{count}", subscription,
			option("count n", "{count}", intValue, "how many").required("10")),
		verb("clear-backlog TOPIC", "Acknowledge all of a subscription's backlog", "POST "+s+"/skip_all", subscription),
		verb("expire-messages TOPIC", "Drop the older part of a backlog", "POST "+s+"/expireMessages/{seconds}", subscription,
			age("expireTime t").withExample("1h"), option("position p", "", messageTargetValue, "expire through this LEDGER:ENTRY"), excluded).withPrepare(timeOrID("--expireTime or --position")),
		verb("expire-messages-all-subscriptions TOPIC", "Drop the older part of every backlog", "POST "+t+"/all_subscription/expireMessages/{seconds}",
			age("expireTime t").required("1h")),
		verb("reset-cursor TOPIC", "Move a subscription back or forward", "POST "+s+"/resetcursor/{time}", subscription,
			option("time t", "{time}", timeAgoValue, "to this long ago").withExample("3h"),
			option("messageId m", "", messageTargetValue, "to earliest, latest or LEDGER:ENTRY"), excluded).withPrepare(timeOrID("--time or --messageId")),
		verb("truncate TOPIC", "Drop all of a topic's messages", "DELETE "+t+"/truncate"),
		verb("terminate TOPIC", "Close a topic to producers for good", "POST "+t+"/terminate"),
		verb("partitioned-terminate TOPIC", "Close every partition to producers for good", "POST "+t+"/terminate/partitions"),
	}
}

func namespaceBacklogVerbs() []adminVerb {
	bundle := option("bundle b", "{bundle}", textValue, "only in this bundle")
	subscription := option("sub s", "{subscription}", subscriptionValue, "the subscription")
	whole := func(r *adminRequest) error {
		r.path = strings.NewReplacer("/{bundle}", "", "/{subscription}", "").Replace(r.path)
		return nil
	}
	return []adminVerb{
		verb("clear-backlog NAMESPACE", "Acknowledge the backlog of one subscription, or of all, on every topic",
			"POST "+namespaceRoute+"/{bundle}/clearBacklog/{subscription}", subscription.withExample("audit"), bundle,
			option("force", "?force", boolValue, "confirm that it is for every subscription")).withPrepare(func(r *adminRequest) error {
			if strings.HasSuffix(r.path, "{subscription}") && r.query.Get("force") != "true" {
				return usagef("name a subscription with --sub, or give --force to clear them all")
			}
			return whole(r)
		}),
		verb("unsubscribe NAMESPACE", "Delete a subscription on every topic",
			"POST "+namespaceRoute+"/{bundle}/unsubscribe/{subscription}", subscription.required("audit"), bundle).withPrepare(whole),
	}
}

var (
	// The server unescapes a subscription's name twice.
	subscriptionValue = valueKind{name: "text", parse: func(text string) (any, error) { return names.Escape(text), nil }}
	domainValue       = valueKind{name: "domain", choices: []string{"persistent", "non-persistent"}, parse: func(text string) (any, error) {
		_, err := oneOf("persistent", "non-persistent", "all").parse(text)
		return strings.ToUpper(strings.ReplaceAll(text, "-", "_")), err
	}}
	timestampValue = valueKind{name: "time", parse: func(text string) (any, error) {
		moment, err := time.Parse(time.RFC3339, text)
		if err != nil {
			return nil, errors.New("write a time such as 2026-06-28T16:53:08Z")
		}
		return moment.UnixMilli(), nil
	}}
	timeAgoValue = valueKind{name: "time", parse: func(text string) (any, error) {
		seconds, err := secondsValue.parse(text)
		if err != nil {
			return nil, err
		}
		if seconds.(int64) < 0 {
			return nil, errors.New("it cannot be negative")
		}
		now := time.Now()
		return now.UnixMilli() - 1000*min(seconds.(int64), now.Unix()), nil
	}}
	// messageTargetValue is a message id that other flags can add to.
	messageTargetValue = valueKind{name: messageIDValue.name, choices: messageIDValue.choices, parse: func(text string) (any, error) {
		id, err := messageIDValue.parse(text)
		if err != nil {
			return nil, err
		}
		numbers := id.(map[string]int64)
		return map[string]any{"ledgerId": numbers["ledgerId"], "entryId": numbers["entryId"]}, nil
	}}
)

// timeOrID is for a route that ends in a time, or else has a message id for its body.
func timeOrID(flags string) func(*adminRequest) error {
	return func(r *adminRequest) error {
		untimed, _, timeless := strings.Cut(r.path, "/{")
		if timeless != (r.body != nil) {
			return usagef("give either %s", flags)
		}
		r.path = untimed
		return nil
	}
}

func (v adminVerb) withPerform(perform func(*adminRequest, io.Writer) error) adminVerb {
	v.perform = perform
	return v
}

// peekedMessage has a payload if that is text, and otherwise payloadBase64.
type peekedMessage struct {
	ID            string            `json:"messageId"`
	PublishTime   string            `json:"publishTime"`
	Producer      string            `json:"producerName"`
	Key           string            `json:"key,omitempty"`
	Properties    map[string]string `json:"properties,omitempty"`
	Encrypted     bool              `json:"encrypted,omitempty"`
	Payload       *string           `json:"payload,omitempty"`
	PayloadBase64 []byte            `json:"payloadBase64,omitempty"`
}

func (m peekedMessage) with(payload []byte) peekedMessage {
	if utf8.Valid(payload) {
		m.Payload = new(string(payload))
	} else {
		m.PayloadBase64 = payload
	}
	return m
}

// messages makes a request that is answered with an entry, and takes that apart.
func (r *adminRequest) messages() (status int, messages []peekedMessage, err error) {
	status, body, err := r.send()
	if err != nil {
		return status, nil, err
	}
	header := func(name string) string { return r.responseHeader.Get("X-Pulsar-" + name) }
	entry := peekedMessage{
		ID: header("Message-ID"), PublishTime: header("publish-time"), Producer: header("producer-name"),
		Key: header("partition-key"), Encrypted: header("Is-Encrypted") != "",
	}
	count, _ := strconv.ParseInt(header("num-batch-message"), 10, 32) // an entry without it is no batch
	if count == 0 {
		err := json.Unmarshal([]byte(header("PROPERTY")), &entry.Properties)
		return status, []peekedMessage{entry.with(body)}, err
	}
	metadata, err := proto.Marshal(&pb.Metadata{BatchSize: new(int32(count))})
	if err != nil {
		return status, nil, err
	}
	opened, err := batch.Open(r.ctx, wire.FromParts(metadata, body))
	if err != nil {
		return status, nil, err
	}
	defer opened.Close()
	for i, single := range opened.Messages() {
		m := entry.with(single.Payload)
		m.ID = fmt.Sprintf("%s:%d", entry.ID, i)
		m.Key = string(single.Key)
		m.Properties = maps.Collect(single.Properties())
		messages = append(messages, m)
	}
	return status, messages, nil
}

func printMessages(to io.Writer, messages []peekedMessage) error {
	encoder := json.NewEncoder(to)
	encoder.SetIndent("", "  ")
	encoder.SetEscapeHTML(false)
	return encoder.Encode(messages)
}

func showEntry(r *adminRequest, to io.Writer) error {
	_, messages, err := r.messages()
	if err != nil {
		return err
	}
	return printMessages(to, messages)
}

func peekMessages(r *adminRequest, to io.Writer) error {
	count, _ := strconv.Atoi(r.query.Get("count")) // the flag has checked it
	if count < 1 {
		return usagef("--count must be 1 or more")
	}
	path, all := r.path, []peekedMessage{}
	for position := 1; len(all) < count; position++ {
		r.path = path + strconv.Itoa(position)
		status, messages, err := r.messages()
		if status == http.StatusNotFound && position > 1 {
			break
		}
		if err != nil {
			return err
		}
		all = append(all, messages...)
	}
	return printMessages(to, all[:min(count, len(all))])
}
