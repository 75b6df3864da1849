package storage

// Compacts reports whether the view has an index from its compacted ledger, if at all.
func (v CompactedView) Compacts(index int64) bool {
	_, boundary := v.parts()
	return index < boundary
}
