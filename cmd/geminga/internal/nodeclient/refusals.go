package nodeclient

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"regexp"
	"strings"

	"github.com/apache/pulsar-client-go/pulsar"
)

type refusal struct {
	status int
	reason string
}

func (r refusal) Error() string { return r.reason }

// refusalOf gives the node's words, and what to do about them.
func refusalOf(status int, answer []byte) error {
	words := cmp.Or(strings.TrimSpace(ServerReason(errors.New(string(answer)))), http.StatusText(status))
	if status == http.StatusUnauthorized {
		return refusal{status, words + "; " + signInAdvice}
	}
	return refusal{status, withAdvice(words)}
}

// RefusedWith reports whether an error is a refusal with that HTTP status.
func RefusedWith(err error, status int) bool {
	r, refused := errors.AsType[refusal](err)
	return refused && r.status == status
}

const signInAdvice = "give a valid token with --token-file or $GEMINGA_TOKEN"

// advice pairs a pattern that matches a whole refusal with what the user should do next. It goes by the text, because
// the binary protocol's refusals have nothing else.
var advice = []struct {
	refusal *regexp.Regexp
	next    string
}{
	{regexp.MustCompile(`^.*(no credentials|needs credentials|the token).*$`), signInAdvice},
	{regexp.MustCompile(`^(this role|role .*) may not .*$`), "ask an admin for that, or use another token"},
	{regexp.MustCompile(`^topic [\w-]+://(.+)/[^/]+ does not exist$`), "see `geminga admin topics list $1`"},
	{regexp.MustCompile(`(?i)^namespace (\S+ )?does not exist$`), "see `geminga admin namespaces list TENANT`"},
	{regexp.MustCompile(`(?i)^tenant (\S+ )?does not exist$`), "see `geminga admin tenants list`"},
	{regexp.MustCompile(`^the topic or its namespace does not exist$`), "check the name, or make it with `geminga admin`"},
	{regexp.MustCompile(`^region \S+ has no ledger \d+$`), "see `geminga ledgers list`"},
	{regexp.MustCompile(`^region \S+ has no node \S+$`), "see `geminga status`"},
	{regexp.MustCompile(`^.*the region's metadata store is not answering.*$`), "start the nodes that `geminga status` shows as down, or name another with --url"},
	{regexp.MustCompile(`^.*no broker that may serve namespace \S+ is up$`), "see `geminga status`, and `geminga admin ns-isolation-policy list REGION`"},
}

func withAdvice(words string) string {
	if words == "AuthorizationError" { // from a lookup, the client keeps only the code
		words = "this role may not use the topic"
	}
	for _, a := range advice {
		if a.refusal.MatchString(words) {
			return words + "; " + a.refusal.ReplaceAllString(words, a.next)
		}
	}
	return words
}

// clientWrapping matches what the client puts before the server's own words.
var clientWrapping = regexp.MustCompile(`(?s)^.*?(?:server error: \w+: |Code: \d+, Reason: )`)

// FromServer reports whether an error of the Pulsar client holds a node's refusal.
func FromServer(err error) bool { return clientWrapping.MatchString(err.Error()) }

// Explain gives the server's words from an error of the Pulsar client, and what to do about them.
func Explain(err error) string { return withAdvice(ServerReason(err)) }

func ServerReason(err error) string {
	text := clientWrapping.ReplaceAllString(err.Error(), "")
	if text == "TopicNotFound" { // from a lookup, the client keeps only the code
		return "the topic or its namespace does not exist"
	}
	if text == `parse "": empty url` { // a lookup had no address of the kind that the client wanted
		return "the broker takes clients only with TLS, or only without; change the scheme and port of --url"
	}
	var body struct{ Reason string }
	if json.Unmarshal([]byte(text), &body) == nil && body.Reason != "" {
		return body.Reason
	}
	return text
}

// ErrNoReceipt is a send that timed out.
var ErrNoReceipt = errors.New("the server did not answer in time")

// ExplainSend says why a message of some size has no receipt.
func ExplainSend(err error, size int) error {
	switch {
	case errors.Is(err, pulsar.ErrMessageTooLarge), errors.Is(err, pulsar.ErrFailAddToBatch):
		return fmt.Errorf("at %d bytes it is too large for the server's broker.maxMessageSize", size)
	case errors.Is(err, pulsar.ErrSendTimeout):
		return ErrNoReceipt
	}
	return errors.New(ServerReason(err))
}
