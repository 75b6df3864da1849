package names

import (
	"testing"

	"github.com/geminga-mq/geminga/internal/fuzztest"
)

func FuzzName(f *testing.F) {
	for _, name := range []string{"t", "a/b", "a/global/b", "a/eu/b/t-partition-01", "non-persistent://a/b/é-partition-7", "a/b/persistent/t"} {
		f.Add(name)
	}
	f.Fuzz(func(t *testing.T, name string) {
		fuzztest.RoundTrip(t, name, ParseNamespace, Namespace.String)
		fuzztest.RoundTrip(t, name, TopicOfLog, Topic.LogName)
		topic, ok := fuzztest.RoundTrip(t, name, ParseTopic, Topic.String)
		if !ok {
			return
		}
		if ofLog, err := TopicOfLog(topic.LogName()); err != nil || ofLog != topic {
			t.Fatalf("the log of %v belongs to %v, %v", topic, ofLog, err)
		}
		if parent, index := topic.Partition(); index >= 0 && parent.WithPartition(index) != topic {
			t.Fatalf("%v is taken for partition %d of %v", topic, index, parent)
		}
	})
}
