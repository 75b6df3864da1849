package dispatch

// EndSink is a Sink that wants to know when there is nothing more to come.
type EndSink interface {
	// EndOfTopic may be called any number of times.
	EndOfTopic()
}

// AnnounceEnd tells the consumers that the topic is terminated, and that they have acked all of it.
func (s *Subscription) AnnounceEnd() {
	for _, c := range s.Members() {
		if sink, ok := c.sink.(EndSink); ok {
			sink.EndOfTopic()
		}
	}
}
