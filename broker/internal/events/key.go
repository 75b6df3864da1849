package events

import (
	"strings"

	"github.com/geminga-mq/geminga/internal/names"
)

const nonPersistentKey = "non-persistent://"

// Key tells a topic's policies from the others of its namespace, where each domain may have a topic of one name.
func Key(topic names.Topic) string {
	if topic.Persistent {
		return topic.Local
	}
	return nonPersistentKey + topic.Local
}

func topicOfKey(namespace names.Namespace, key string) names.Topic {
	local, nonPersistent := strings.CutPrefix(key, nonPersistentKey)
	return names.Topic{Persistent: !nonPersistent, Namespace: namespace, Local: local}
}
