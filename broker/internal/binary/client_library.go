package binary

import (
	"fmt"
	"strings"
)

// clientLibrary is the stock client that a connection comes from. They react differently to the same response.
type clientLibrary uint8

const (
	otherLibrary clientLibrary = iota
	goLibrary
	javaLibrary
	cppLibrary // which the Python and Node.js clients wrap
)

func libraryOf(clientVersion string) clientLibrary {
	switch {
	case strings.HasPrefix(clientVersion, "Pulsar-Go-"):
		return goLibrary
	case strings.HasPrefix(clientVersion, "Pulsar-Java"):
		return javaLibrary
	case strings.HasPrefix(clientVersion, "Pulsar-CPP-"):
		return cppLibrary
	}
	return otherLibrary
}

// listensWhileSubscribing reports whether a client is the Go client from 0.20 on, whose consumers hear of a close
// before their SUBSCRIBE is answered. A build that does not know its version is taken for a new one.
func listensWhileSubscribing(clientVersion string) bool {
	var minor int
	if _, err := fmt.Sscanf(clientVersion, "Pulsar-Go-v0.%d.", &minor); err == nil {
		return minor >= 20
	}
	return libraryOf(clientVersion) == goLibrary
}
