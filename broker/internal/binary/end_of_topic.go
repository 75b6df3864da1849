package binary

import "github.com/geminga-mq/geminga/internal/wire/pb"

// endOfTopicSince is the first version that knows REACHED_END_OF_TOPIC.
const endOfTopicSince = 9

// EndOfTopic sends REACHED_END_OF_TOPIC, once. The Go and C++ clients name a version that
// has the command, and yet drop their connection when it comes.
func (k *consumer) EndOfTopic() {
	c := k.conn
	if c.protocol >= endOfTopicSince && (c.isRelayed() || c.library == javaLibrary) && !k.endOfTopicSent.Swap(true) {
		c.out.send(pb.Kind_REACHED_END_OF_TOPIC, &pb.EndOfTopic{Consumer: &k.id})
	}
}
