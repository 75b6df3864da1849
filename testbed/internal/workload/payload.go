package workload

import (
	"bytes"
	"crypto/sha256"
	"fmt"
	"math/rand/v2"
	"strings"

	"github.com/geminga-mq/geminga/testbed/internal/judge"
)

// paddingSize is larger for the trimmed topic, so that a few messages fill a ledger and a volume.
func paddingSize(producer string) int {
	if strings.HasSuffix(producer, "/"+heavy) {
		return 8 << 10
	}
	return 256
}

// Payload is the message's name, and bytes that follow from the name, so that a change to any of it shows.
func Payload(m judge.Message) []byte {
	name, padding := fmt.Appendf(nil, "%s %d\n", m.Producer, m.Number), make([]byte, paddingSize(m.Producer))
	_, _ = rand.NewChaCha8(sha256.Sum256(name)).Read(padding) // it never fails
	return append(name, padding...)
}

func identify(data []byte) (m judge.Message) {
	name, _, _ := bytes.Cut(data, []byte("\n"))
	if _, err := fmt.Sscanf(string(name), "%s %d", &m.Producer, &m.Number); err != nil || !bytes.Equal(data, Payload(m)) {
		return judge.Message{Producer: fmt.Sprintf("%.40q", data), Number: -1}
	}
	return m
}
