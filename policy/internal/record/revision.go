package record

// Revision rises with each commit that the table has taken in whole.
func (r *Replica) Revision() int64 {
	r.progressMu.Lock()
	defer r.progressMu.Unlock()
	return r.revision
}
