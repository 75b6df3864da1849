package record

// Revision rises with each commit that the table has taken in whole.
func (r *Replica) Revision() int64 {
	r.progress.Lock()
	defer r.progress.Unlock()
	return r.revision
}
