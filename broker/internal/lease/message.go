package lease

import (
	"errors"
	"time"

	"github.com/geminga-mq/geminga/internal/stored"
)

var messageFormat = stored.Format{Name: "lease message", Version: 1}

// Message is a request or a reply. It may be lost, late, repeated or out of order.
type Message struct {
	Request *Request `json:"request,omitempty"`
	Reply   *Reply   `json:"reply,omitempty"`
}

// Envelope is a message that is to be sent.
type Envelope struct {
	To Address
	Message
}

// Round names one round of a broker's requests.
type Round struct {
	// Boot is new each time the broker starts.
	Boot uint64 `json:"boot"`
	Sent Time   `json:"sent"`
}

// Claim asks for a vote on one namespace.
type Claim struct {
	Namespace string        `json:"namespace"`
	Term      int           `json:"term"`
	Lease     time.Duration `json:"lease"`
}

// Request asks for votes on all the namespaces whose home is its sender's region, and gives up those on any other.
type Request struct {
	Round
	// Digest is that of the claims, which are left out once the receiver has them.
	Digest  uint64   `json:"digest"`
	Claims  []Claim  `json:"claims,omitempty"`
	Regions []string `json:"regions"`
}

// Reply gives votes, and says how its sender finds the other regions.
type Reply struct {
	Round
	// Digest is that of the request's claims, or zero if the sender lacks them and so gives no vote.
	Digest uint64 `json:"digest"`
	// Refused has the places in the claims of those that get no vote.
	Refused []int `json:"refused,omitempty"`
	// Spent is how much shorter than was asked each vote is.
	Spent time.Duration `json:"spent"`
	// Age is that of the sender's view.
	Age     time.Duration `json:"age"`
	Regions []string      `json:"regions"`
	// Silent says how long each other region has not answered. It is nil if the sender reaches no majority.
	Silent map[string]time.Duration `json:"silent,omitempty"`
	// Homes is a digest of the sender's homes, or zero if it may have an unexpired vote for another region than those.
	Homes uint64 `json:"homes,omitempty"`
	// Contacts are the brokers of its region that are to be asked.
	Contacts []string `json:"contacts,omitempty"`
}

// Encode returns the message as it travels.
func (m Message) Encode() []byte { return messageFormat.Marshal(m) }

// Decode reads what Encode wrote.
func Decode(data []byte) (m Message, err error) {
	if err := messageFormat.Unmarshal(data, &m); err != nil {
		return m, err
	}
	if (m.Request == nil) == (m.Reply == nil) || m.Reply != nil && m.Reply.Spent < 0 {
		return m, errors.New("the lease message is neither a request nor a reply")
	}
	return m, nil
}
