// Package fifo has a queue that reuses its memory.
package fifo

// Queue is first in, first out. A plain slice that is cut at the
// front and appended to at the back would be copied over and over.
type Queue[T any] struct {
	buffer []T
	head   int
}

// Items returns what is queued, oldest first. It is valid until the next change.
func (q *Queue[T]) Items() []T { return q.buffer[q.head:] }

func (q *Queue[T]) Len() int { return len(q.buffer) - q.head }

func (q *Queue[T]) Push(item T) {
	if len(q.buffer) == cap(q.buffer) {
		kept := q.Items()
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

// Pop removes the oldest count items.
func (q *Queue[T]) Pop(count int) {
	clear(q.Items()[:count])
	q.head += count
	if q.Len() == 0 {
		q.buffer, q.head = q.buffer[:0], 0
	}
}

// Shrink gives the memory of an empty queue back.
func (q *Queue[T]) Shrink() {
	if q.Len() == 0 {
		q.buffer = nil
	}
}
