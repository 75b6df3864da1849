package binary

import (
	"github.com/geminga-mq/geminga/broker/internal/dispatch"
	"github.com/geminga-mq/geminga/internal/wire/pb"
)

// keysOf returns the keys that a SUBSCRIBE asks for. Clients also send this
// part with the modes that it means nothing to.
func keysOf(command *pb.Subscribe) (keys dispatch.Keys) {
	asked := command.GetKeys()
	switch command.GetMode() {
	case pb.Subscribe_KEY_SHARED:
		keys = dispatch.Keys{Sticky: asked.GetSticky(), OutOfOrder: asked.GetOutOfOrder()}
	case pb.Subscribe_EXCLUSIVE:
		keys.Sticky = len(asked.GetRanges()) > 0
	default:
	}
	if keys.Sticky {
		for _, r := range asked.GetRanges() {
			keys.Ranges = append(keys.Ranges, dispatch.Range{First: r.GetFirst(), Last: r.GetLast()})
		}
	}
	return keys
}

func checkKeys(command *pb.Subscribe) error {
	if err := keysOf(command).Check(); err != nil {
		return &protocolError{pb.Code_CONSUMER_ASSIGN_ERROR, err.Error()}
	}
	return nil
}
