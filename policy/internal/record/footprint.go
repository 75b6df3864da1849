package record

// About what a table spends on a record and on each of its parts, besides their text, in bytes.
const recordCost, fieldCost, countCost = 640, 160, 48

// Footprint returns about how many bytes of memory a table spends on the record.
func (r Record) Footprint() int64 {
	bytes := recordCost + 2*len(r.Key)
	for name, f := range r.Fields {
		bytes += fieldCost + len(name) + len(f.Value)
	}
	for name := range r.Counts {
		bytes += countCost + len(name)
	}
	return int64(bytes)
}

// Observer is told of a record that a table takes in (sign 1) or lets go of (-1), and of the key of its
// outermost ancestor, or else its own. It must not call the table.
type Observer func(root string, r Record, sign int64)

// Observe replaces the table's observer, and tells it of every record that is held already.
func (t *Table) Observe(observer Observer) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.observer = observer
	for i := range t.buckets {
		for _, r := range t.buckets[i].rows {
			t.notifyObserver(r.Record, 1)
		}
	}
}

// notifyObserver passes over the zero Record. t.mu is held.
func (t *Table) notifyObserver(r Record, sign int64) {
	if t.observer == nil || r.Key == "" {
		return
	}
	root := r.Key
	for parent := t.parent(root); parent != ""; parent = t.parent(root) {
		root = parent
	}
	t.observer(root, r, sign)
}
