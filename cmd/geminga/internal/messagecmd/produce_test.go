package messagecmd

import (
	"context"
	"io"
	"slices"
	"strings"
	"testing"

	"github.com/apache/pulsar-client-go/pulsar"
)

// fakeSender gives each message the outcome that the function returns.
type fakeSender func(payload string) error

func (f fakeSender) SendAsync(_ context.Context, m *pulsar.ProducerMessage, done func(pulsar.MessageID, *pulsar.ProducerMessage, error)) {
	done(nil, m, f(string(m.Payload)))
}

func TestEachLineIsAMessage(t *testing.T) {
	long := strings.Repeat("x", 3<<20)
	for input, want := range map[string][]string{
		"":                                  nil,
		"a":                                 {"a"},
		"a\r\n\r\n b \nc\rd":                {"a", "", " b ", "c\rd"},
		"\xef\xbb\xbfa\n\xff\n":             {"a", "\xff"},
		"\xff\xfea\x00\r\x00\n\x00\xe9\x00": {"a", "é"},
		"\xff\x00\n":                        {"\xff\x00"},
		"\xf0":                              {"\xf0"},
		long + "\nb":                        {long, "b"},
	} {
		var got []string
		collect := fakeSender(func(payload string) error { got = append(got, payload); return nil })
		if err := publishLines(t.Context(), collect, pulsar.ProducerMessage{}, strings.NewReader(input)); err != nil || !slices.Equal(got, want) {
			t.Errorf("%.20q: got %.20q, %v", input, got, err)
		}
	}
}

func TestPublishingStopsAtTheFirstFailure(t *testing.T) {
	refuse := fakeSender(func(payload string) error {
		if payload == "big" {
			return pulsar.ErrMessageTooLarge
		}
		return nil
	})
	for input, want := range map[string]string{
		"a\nb\nbig\nc\n":                       "line 3 has no receipt: at 3 bytes it is too large for the server's broker.maxMessageSize (lines with a receipt: 2)",
		"a\n" + strings.Repeat("x", maxLine+1): "line 2 has no receipt: it is longer than 33 MiB (lines with a receipt: 1)",
	} {
		if err := publishLines(t.Context(), refuse, pulsar.ProducerMessage{}, strings.NewReader(input)); err == nil || err.Error() != want {
			t.Errorf("got %v, want %s", err, want)
		}
	}
}

func TestShortLineIsSentAtOnceAndAnInterruptIsAFailure(t *testing.T) {
	input, keyboard := io.Pipe()
	defer keyboard.Close()
	go io.WriteString(keyboard, "a\n") //nolint:errcheck // the count of receipts shows whether it arrived
	ctx, interrupt := context.WithCancel(t.Context())
	err := publishLines(ctx, fakeSender(func(string) error { interrupt(); return nil }), pulsar.ProducerMessage{}, input)
	if err == nil || err.Error() != "interrupted before the end of the input (lines with a receipt: 1)" {
		t.Errorf("got %v", err)
	}
}
