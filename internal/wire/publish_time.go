package wire

// PublishTime returns when a message was published, in Unix milliseconds. It reads no further than that field, which comes third.
func PublishTime(message []byte) (millis int64, ok bool) {
	metadata, _, _ := splitMessage(message) // a malformed message has no time
	for f := (fields{rest: metadata}); f.next(); {
		if f.isVarint(3) {
			return int64(f.value), true
		}
	}
	return 0, false
}
