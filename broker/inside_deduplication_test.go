package broker

// ProducerNames counts the names that deduplication remembers, of all topics.
func (s *Server) ProducerNames() (count int) {
	for _, t := range s.topics.Loaded() {
		count += len(t.Log().Producers.LastSequenceIDs())
	}
	return count
}
