package acks

// maskCost is about what the map of partly acked batches spends on one, besides its words.
const maskCost = 72

// Footprint returns about how many bytes the set takes. It takes time in proportion to that.
func (s *Set) Footprint() (bytes int64) {
	if len(s.partial) == 0 {
		s.partial = nil // a map never shrinks
	}
	for _, mask := range s.partial {
		bytes += maskCost + 8*int64(cap(mask))
	}
	if !s.above.IsEmpty() {
		bytes += int64(s.above.GetSizeInBytes())
	}
	return bytes
}

// Scatters reports whether an ack, of a whole entry or of a part, would give the set a further run or mask.
// One of the first unacked entry never counts, so a consumer that acks in order can always go on.
func (s *Set) Scatters(index int64, partly bool) bool {
	if index == s.floor || s.Acked(index) || s.partial[index] != nil {
		return false
	}
	return partly || !s.Acked(index-1) && !s.Acked(index+1)
}
