package wire

// WithoutReplicated returns a message as it was before AppendReplicated.
func WithoutReplicated(data []byte) ([]byte, error) {
	metadata, payload, err := splitMessage(data)
	if err == nil {
		err = Verify(data)
	}
	if err != nil {
		return nil, err
	}
	var kept []byte
	f := fields{rest: metadata}
	for field := f.rest; f.next(); field = f.rest {
		if f.number != fieldReplicatedFrom {
			kept = append(kept, field[:len(field)-len(f.rest)]...)
		}
	}
	if f.broken {
		return nil, malformed("the message's metadata cannot be read")
	}
	return FromParts(kept, payload), nil
}
