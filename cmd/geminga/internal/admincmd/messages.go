package admincmd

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

	"google.golang.org/protobuf/proto"

	"github.com/geminga-mq/geminga/cmd/geminga/internal/cli"
	"github.com/geminga-mq/geminga/cmd/geminga/internal/nodeclient"
	"github.com/geminga-mq/geminga/internal/batch"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/wire"
	"github.com/geminga-mq/geminga/internal/wire/pb"
)

// The verbs of `geminga admin` that read messages and move subscriptions.

func messageVerbs() []adminVerb {
	const t, s = topicRoute, topicRoute + "/subscription/{subscription}"
	excluded := inBody.option("exclude-reset-position", "e", "excluded", boolValue, "leave that message itself out")
	age := inPath.option("expireTime", "t", "seconds", secondsValue, "expire what is older than this")
	return []adminVerb{
		verb("peek-messages TOPIC", "Show the start of a subscription's backlog", "GET "+s+"/position/", subscription,
			inQuery.option("count", "n", "count", intValue, "how many messages").withDefault("1")).withPerform(peekMessages),
		verb("examine-messages TOPIC", "Show an entry by its distance from either end", "GET "+t+"/examinemessage",
			inQuery.option("initialPosition", "i", "initialPosition", oneOf("earliest", "latest"), "earliest or latest").withDefault("latest"),
			inQuery.option("messagePosition", "m", "messagePosition", intValue, "the distance, from 1").withDefault("1")).withPerform(showEntry),
		verb("get-message-by-id TOPIC", "Show an entry", "GET "+t+"/ledger/{ledger}/entry/{entry}",
			inPath.option("ledgerId", "l", "ledger", intValue, "its ledger").required("12"),
			inPath.option("entryId", "e", "entry", intValue, "its place there").required("3")).withPerform(showEntry),
		verb("get-message-id TOPIC", "Show the id of the first message from a time on", "GET "+t+"/messageid/{time}",
			inPath.option("datetime", "d", "time", timestampValue, "the time").required("2026-06-28T16:53:08Z")),
		verb("get-message-id-by-index TOPIC", "Show the id of the entry that has a region's nth message", "GET "+t+"/getMessageIdByIndex",
			inQuery.option("index", "i", "index", intValue, "how many messages came before it").required("0")),
		verb("last-message-id TOPIC", "Show the id of the last message", "GET "+t+"/lastMessageId"),

		verb("get-backlog TOPIC", "Show a topic's ledgers, and each subscription's backlog", "GET "+t+"/backlog"),
		verb("get-backlog-size TOPIC", "Show the bytes that follow a message", "PUT "+t+"/backlogSize",
			bodyOption("messageId", "m", messageIDValue, "earliest or LEDGER:ENTRY").withDefault("earliest")),
		verb("analyze-backlog TOPIC", "Count the entries and messages of a backlog, by reading it", "POST "+s+"/analyzeBacklog", subscription,
			bodyOption("position", "p", messageIDValue, "start at this LEDGER:ENTRY")),

		verb("skip TOPIC", "Acknowledge the first entries of a backlog", "POST "+s+"/skip/{count}", subscription,
			inPath.option("count", "n", "count", intValue, "how many").required("10")),
		verb("clear-backlog TOPIC", "Acknowledge all of a subscription's backlog", "POST "+s+"/skip_all", subscription),
		verb("expire-messages TOPIC", "Drop the older part of a backlog", "POST "+s+"/expireMessages/{seconds}", subscription,
			age.withExample("1h"), bodyOption("position", "p", messageIDValue, "expire through this LEDGER:ENTRY"), excluded).withPrepare(timeOrID("--expireTime or --position")),
		verb("expire-messages-all-subscriptions TOPIC", "Drop the older part of every backlog", "POST "+t+"/all_subscription/expireMessages/{seconds}",
			age.required("1h")),
		verb("reset-cursor TOPIC", "Move a subscription back or forward", "POST "+s+"/resetcursor/{time}", subscription,
			inPath.option("time", "t", "time", timeAgoValue, "to this long ago").withExample("3h"),
			bodyOption("messageId", "m", messageIDValue, "to earliest, latest or LEDGER:ENTRY"), excluded).withPrepare(timeOrID("--time or --messageId")),
		verb("trim-topic TOPIC", "Delete now the ledgers that nothing needs", "POST "+t+"/trim"),
		verb("truncate TOPIC", "Drop all of a topic's messages", "DELETE "+t+"/truncate"),
		verb("terminate TOPIC", "Close a topic to producers for good", "POST "+t+"/terminate"),
		verb("partitioned-terminate TOPIC", "Close every partition to producers for good", "POST "+t+"/terminate/partitions"),
	}
}

func namespaceBacklogVerbs() []adminVerb {
	bundle := inPath.option("bundle", "b", "bundle", textValue, "only in this bundle")
	subscription := inPath.option("sub", "s", "subscription", subscriptionValue, "the subscription")
	return []adminVerb{
		verb("clear-backlog NAMESPACE", "Acknowledge the backlog of one subscription, or of all, on every topic",
			"POST "+namespaceRoute+"/{bundle}/clearBacklog/{subscription}", subscription.withExample("audit"), bundle,
			inQuery.option("force", "", "force", boolValue, "confirm that it is for every subscription")).withPrepare(func(r *adminRequest) error {
			if strings.HasSuffix(r.path, "{subscription}") && r.query.Get("force") != "true" {
				return cli.Usagef("name a subscription with --sub, or give --force to clear them all")
			}
			return nil
		}),
		verb("unsubscribe NAMESPACE", "Delete a subscription on every topic",
			"POST "+namespaceRoute+"/{bundle}/unsubscribe/{subscription}", subscription.required("audit"), bundle),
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
)

// timeOrID is for a route that ends in a time, or else has a message id for its body.
func timeOrID(flags string) func(*adminRequest) error {
	return func(r *adminRequest) error {
		if timeless := strings.HasSuffix(r.path, "}"); timeless != (r.body != nil) {
			return cli.Usagef("give either %s", flags)
		}
		return nil
	}
}

type peekedMessage struct {
	ID          string            `json:"messageId"`
	PublishTime string            `json:"publishTime"`
	Producer    string            `json:"producerName"`
	Key         string            `json:"key,omitempty"`
	Properties  map[string]string `json:"properties,omitempty"`
	Encrypted   bool              `json:"encrypted,omitempty"`
	cli.Payload
}

// messages makes a request that is answered with an entry, and takes that apart.
func (r *adminRequest) messages() (messages []peekedMessage, err error) {
	response, err := r.send()
	if err != nil {
		return nil, err
	}
	header := func(name string) string { return response.Header.Get("X-Pulsar-" + name) }
	entry := peekedMessage{
		ID: header("Message-ID"), PublishTime: header("publish-time"), Producer: header("producer-name"),
		Key: header("partition-key"), Encrypted: header("Is-Encrypted") != "",
	}
	count, _ := strconv.ParseInt(header("num-batch-message"), 10, 32) // an entry without it is no batch
	if count == 0 {
		entry.Payload = cli.PayloadOf(response.Body)
		err := json.Unmarshal([]byte(header("PROPERTY")), &entry.Properties)
		return []peekedMessage{entry}, err
	}
	metadata, err := proto.Marshal(&pb.Metadata{BatchSize: new(int32(count))})
	if err != nil {
		return nil, err
	}
	opened, err := batch.Open(r.ctx, wire.FromParts(metadata, response.Body))
	if err != nil {
		return nil, err
	}
	defer opened.Close()
	for i, single := range opened.Messages() {
		m := entry
		m.Payload = cli.PayloadOf(single.Payload)
		m.ID = fmt.Sprintf("%s:%d", entry.ID, i)
		m.Key = string(single.Key)
		m.Properties = maps.Collect(single.Properties())
		messages = append(messages, m)
	}
	return messages, nil
}

func showEntry(r *adminRequest, to io.Writer) error {
	messages, err := r.messages()
	if err != nil {
		return err
	}
	return cli.EncodeJSON(to, messages, "  ")
}

func peekMessages(r *adminRequest, to io.Writer) error {
	count, _ := strconv.Atoi(r.query.Get("count")) // the flag has checked it
	if count < 1 {
		return cli.Usagef("--count must be 1 or more")
	}
	path, all := r.path, []peekedMessage{}
	for position := 1; len(all) < count; position++ {
		r.path = path + strconv.Itoa(position)
		messages, err := r.messages()
		if nodeclient.RefusedWith(err, http.StatusNotFound) && position > 1 {
			break
		}
		if err != nil {
			return err
		}
		all = append(all, messages...)
	}
	return cli.EncodeJSON(to, all[:min(count, len(all))], "  ")
}
