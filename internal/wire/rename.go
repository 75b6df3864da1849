package wire

import (
	"encoding/binary"

	"google.golang.org/protobuf/encoding/protowire"

	"github.com/geminga-mq/geminga/internal/wire/pb"
)

// AppendRenamingSuccess appends a SUCCESS that has the body of a CONSUMER_STATS_RESPONSE beside its own. A Go
// consumer that gets this in answer to SUBSCRIBE takes the name in it for its own in every later SUBSCRIBE.
func AppendRenamingSuccess(dst []byte, request uint64, name string) []byte {
	const requestField, nameField = 1, 7
	success := appendVarint(nil, requestField, request)
	stats := protowire.AppendString(protowire.AppendTag(appendVarint(nil, requestField, request), nameField, protowire.BytesType), name)

	command := appendVarint(nil, 1, uint64(pb.Kind_SUCCESS))
	command = protowire.AppendBytes(protowire.AppendTag(command, protowire.Number(pb.Kind_SUCCESS), protowire.BytesType), success)
	command = protowire.AppendBytes(protowire.AppendTag(command, protowire.Number(pb.Kind_CONSUMER_STATS_RESPONSE), protowire.BytesType), stats)
	dst = binary.BigEndian.AppendUint32(dst, uint32(4+len(command)))
	dst = binary.BigEndian.AppendUint32(dst, uint32(len(command)))
	return append(dst, command...)
}
