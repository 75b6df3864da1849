package storage

// HeldByPeers returns how far every region that has reported holds each origin. It is empty if none has.
func (l *Log) HeldByPeers() Marks {
	l.mu.Lock()
	defer l.mu.Unlock()
	held := Marks{}
	for origin := range l.summary.marks {
		for _, p := range l.peerReports {
			if least, known := held[origin]; p.Incarnation != 0 && (!known || p.Marks[origin] < least) {
				held[origin] = p.Marks[origin]
			}
		}
	}
	return held
}
