package volume

// maxMargin bounds how far above its reserve a disk counts as low.
const maxMargin = 1 << 30

// lowMark is the free space below which room is to be made, so that it comes before the reserve is reached.
func (sp *space) lowMark() int64 { return sp.reserve + min(sp.reserve, maxMargin) }

func (sp *space) low() bool { return sp.free.Load() < sp.lowMark() }

// Size returns that of the disk, or the store's limit if that is less.
func (s *Store) Size() int64 { return s.space.total }

// Shortage returns how many bytes of ledgers must yet be dropped for the disk not to be low, and how
// many of dropped ones are about to be given back. Both are zero unless it is low.
func (s *Store) Shortage() (wanted, returning int64) {
	free := s.space.measure()
	if !s.space.low() {
		return 0, 0
	}
	s.mu.RLock()
	defer s.mu.RUnlock()
	for _, v := range s.volumes {
		if s.worthCopyingWhenLow(v) {
			returning += v.bytes - v.live
		}
	}
	return max(s.space.lowMark()-free-returning, 0), returning
}

// worthCopyingWhenLow needs s.mu.
func (s *Store) worthCopyingWhenLow(v *volume) bool {
	return v.bytes-v.live >= max(min(1<<20, s.volumeSize/16), v.bytes/8)
}
