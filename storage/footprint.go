package storage

// About what a log spends on each of the things that it can have any number of, in bytes.
const (
	// segmentCost includes the ledger's record, which every node follows, and the bookie's record of it.
	segmentCost = 768
	originCost  = 256
	extentCost  = 32 + extentSpan/8
	delayedCost = 8
	// A subscription keeps a bitmap of the delayed entries that it holds back.
	delayedPerByte = 4
	// A replicated subscription's acks are also kept by number, and for each peer that lacks them.
	replicatedAckCopies = 4
)

// Footprint returns about how many bytes of memory the log's state takes: its chain, its sequence index and the times
// of its delayed entries, and apart from those the producers' names. Its cursors' acks and its cached entries are not in it.
func (l *Log) Footprint() (bytes, names int64) {
	l.mu.Lock()
	defer l.mu.Unlock()
	s := &l.summary
	delayed := s.schedule.Len()
	bytes = segmentCost*int64(len(l.chain.segments)) + originCost*int64(len(s.marks)) + extentCost*s.sequenceIndex.extentCount() +
		delayedCost*delayed + delayed*int64(len(l.cursors.byName))/delayedPerByte
	if !s.hidden.IsEmpty() {
		bytes += int64(s.hidden.GetSizeInBytes())
	}
	return bytes + s.replicateTo.bytes() + l.Duplicates.footprint(), s.producers.bytes
}

// Footprint returns about how many bytes of memory the cursor's acks take, and the index after the last of them.
func (c *Cursor) Footprint() (bytes, end int64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	bytes = c.acks.Footprint()
	for _, set := range c.earlyAcks.sets {
		bytes += set.Footprint()
	}
	if c.replicated != nil {
		bytes *= replicatedAckCopies
	}
	return bytes, c.acks.Last() + 1
}

// Scatters reports whether an ack, of a whole entry or of a part, would add to the holes or the partly acked batches.
func (c *Cursor) Scatters(index int64, partly bool) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.acks.Scatters(index, partly)
}
