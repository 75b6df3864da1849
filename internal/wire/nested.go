package wire

import "google.golang.org/protobuf/reflect/protoreflect"

// maxNested bounds the properties, ids and ranges in a command that the generated code decodes.
// One can take two bytes in a frame, and a hundred in memory.
const maxNested = 1 << 17

// countNested counts the messages within an encoded one. No command contains its own type, which bounds the depth.
func countNested(encoded []byte, of protoreflect.MessageDescriptor) (count int) {
	for f := (fields{rest: encoded}); f.next(); {
		if field := of.Fields().ByNumber(f.number); field != nil && field.Message() != nil && f.isBytes(f.number) {
			count += 1 + countNested(f.bytes, field.Message())
		}
	}
	return count
}
