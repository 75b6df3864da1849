package e2e

import (
	"testing"

	"github.com/apache/pulsar-client-go/pulsar"
	"github.com/apache/pulsar-client-go/pulsar/crypto"
)

// fakeEncryptor stands in for encryption. Unless it names a key, it leaves an entry that nobody can open.
type fakeEncryptor struct {
	crypto.MessageCrypto
	key string
}

func (fakeEncryptor) AddPublicKeyCipher([]string, crypto.KeyReader) error { return nil }

func (g fakeEncryptor) Encrypt(_ []string, _ crypto.KeyReader, metadata crypto.MessageMetadataSupplier, _ []byte) ([]byte, error) {
	if g.key != "" {
		metadata.UpsertEncryptionKey(*crypto.NewEncryptionKeyInfo(g.key, []byte("sealed"), nil))
	}
	return []byte("garbled"), nil
}

func TestConsumeNamesWhatItCannotWriteAndLeavesItInTheBacklog(t *testing.T) {
	t.Parallel()
	_, n := serve(t, standalone(t.TempDir())...)
	for key, words := range map[string]string{"": ":1 cannot be opened", "k": "encrypted"} {
		topic := "t" + key
		n.publish(topic, "before")
		producer := n.producer(pulsar.ProducerOptions{Topic: topic, CompressionType: pulsar.ZSTD, Encryption: &pulsar.ProducerEncryptionInfo{
			KeyReader: crypto.NewFileKeyReader("", ""), MessageCrypto: fakeEncryptor{key: key}, Keys: []string{"k"},
		}})
		_, err := producer.Send(deadline(t), &pulsar.ProducerMessage{Payload: []byte("lost")})
		check(t, err)
		n.publish(topic, "after")

		result := n.command("consume "+topic+" -s s --idle-timeout 30s", "")
		result.fails(1, words)
		if n.stats("public/default/" + topic).Subscriptions["s"].MsgBacklog == 0 {
			t.Errorf("%s: the entry has been acked, and the output is %q", topic, result.stdout)
		}
	}
}
