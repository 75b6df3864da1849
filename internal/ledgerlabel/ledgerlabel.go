// Package ledgerlabel reads what a ledger's metadata says it is for, and selects ledgers by that.
package ledgerlabel

import (
	"encoding/base64"
	"fmt"
	"slices"
	"strings"

	"google.golang.org/protobuf/proto"

	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/wire/pb"
)

var components = []string{"managed-ledger", "compacted-ledger", "schema"}

type Label struct {
	Component string `json:"component"`
	// Topic is a full name.
	Topic  string `json:"topic"`
	Cursor string `json:"cursor,omitempty"`
	// CompactedTo is the id of the last entry that a compacted ledger covers, as LEDGER:ENTRY.
	CompactedTo string `json:"compactedTo,omitempty"`
}

// Of leaves out what the metadata does not say.
func Of(metadata map[string]string) Label {
	l := Label{Component: component(metadata["component"]), Cursor: metadata["pulsar/cursor"]}
	if topic, err := names.TopicOfLog(metadata["pulsar/managed-ledger"]); err == nil {
		l.Topic = topic.String()
	} else if topic, err := names.ParseTopic(metadata["pulsar/compactedTopic"] + metadata["pulsar/schemaId"]); err == nil {
		l.Topic = topic.String()
	}
	var id pb.ID
	if raw, err := base64.StdEncoding.DecodeString(metadata["pulsar/compactedTo"]); err == nil && len(raw) > 0 && proto.Unmarshal(raw, &id) == nil {
		l.CompactedTo = fmt.Sprintf("%d:%d", id.GetLedger(), id.GetEntry())
	}
	return l
}

// component knows the name that older versions of Pulsar gave to compacted ledgers.
func component(name string) string {
	if name == "compacted-topic" {
		return "compacted-ledger"
	}
	return name
}

// Owner returns the ledger's topic, or the zero Topic.
func (l Label) Owner() names.Topic {
	topic, _ := names.ParseTopic(l.Topic)
	return topic
}

// Filter selects ledgers. The zero Filter selects all.
type Filter struct {
	tenant, component, cursor string
	namespace                 names.Namespace
	topic                     names.Topic
}

// ParseFilter reads the keys tenant, namespace, topic, component and cursor.
func ParseFilter(query interface{ Get(name string) string }) (f Filter, err error) {
	f = Filter{tenant: query.Get("tenant"), component: component(query.Get("component")), cursor: query.Get("cursor")}
	if f.component != "" && !slices.Contains(components, f.component) {
		return f, fmt.Errorf("there is no component %.100q; write one of %s", f.component, strings.Join(components, ", "))
	}
	if name := query.Get("namespace"); name != "" {
		f.namespace, err = names.ParseNamespace(name)
		if err != nil {
			return f, err
		}
	}
	if name := query.Get("topic"); name != "" {
		f.topic, err = names.ParseTopic(name)
	}
	return f, err
}

// Selects counts a partition's ledgers as its topic's too.
func (f Filter) Selects(l Label) bool {
	topic := l.Owner()
	parent, _ := topic.Partition()
	return allows(f.tenant, topic.Namespace.Tenant) && allows(f.namespace, topic.Namespace) &&
		(allows(f.topic, topic) || f.topic == parent) && allows(f.component, l.Component) && allows(f.cursor, l.Cursor)
}

func allows[T comparable](wanted, given T) bool {
	var unset T
	return wanted == unset || wanted == given
}
