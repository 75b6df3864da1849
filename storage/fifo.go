package storage

// fifo is a queue that reuses its memory. A plain slice that is cut at the
// front and appended to at the back would be copied over and over.
type fifo[T any] struct {
	buffer []T
	head   int
}

// items returns what is queued, oldest first. It is valid until the next change.
func (q *fifo[T]) items() []T { return q.buffer[q.head:] }

func (q *fifo[T]) len() int { return len(q.buffer) - q.head }

func (q *fifo[T]) push(item T) {
	if len(q.buffer) == cap(q.buffer) {
		kept := q.items()
		if q.head <= len(kept) {
			q.buffer = append(make([]T, 0, 2*len(kept)+2), kept...)
		} else {
			q.buffer = append(q.buffer[:0], kept...)
			clear(kept)
		}
		q.head = 0
	}
	q.buffer = append(q.buffer, item)
}

// pop removes the oldest count items.
func (q *fifo[T]) pop(count int) {
	clear(q.items()[:count])
	q.head += count
	if q.len() == 0 {
		q.buffer, q.head = q.buffer[:0], 0
	}
}

// shrink gives the memory of an empty queue back.
func (q *fifo[T]) shrink() {
	if q.len() == 0 {
		q.buffer = nil
	}
}
