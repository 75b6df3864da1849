package stored

// AppendList appends a field that ReadList reads: a length, then the items.
func AppendList[T any](dst []byte, items []T, appendItem func([]byte, T) []byte) []byte {
	dst = AppendInt(dst, int64(len(items)))
	for _, item := range items {
		dst = appendItem(dst, item)
	}
	return dst
}

// ReadList reads what AppendList wrote, with a function that reads one item from f. An empty list is nil.
func ReadList[T any](f *Fields, readItem func() T) (items []T) {
	for left := f.Count(); left > 0 && f.err == nil; left-- {
		items = append(items, readItem())
	}
	return items
}
