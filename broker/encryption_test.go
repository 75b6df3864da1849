package broker_test

import (
	"crypto/rand"
	"crypto/rsa"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"
	"github.com/apache/pulsar-client-go/pulsar/crypto"
	"google.golang.org/protobuf/encoding/protowire"

	"github.com/geminga-mq/geminga/internal/wire/pb"
)

func keyPair(t *testing.T) crypto.KeyReader {
	key, dir := must(rsa.GenerateKey(rand.Reader, 1024)), t.TempDir()
	write := func(kind string, der []byte) string {
		path := filepath.Join(dir, kind)
		check(t, os.WriteFile(path, pem.EncodeToMemory(&pem.Block{Type: kind, Bytes: der}), 0o600))
		return path
	}
	return crypto.NewFileKeyReader(write("PUBLIC KEY", must(x509.MarshalPKIXPublicKey(&key.PublicKey))), write("RSA PRIVATE KEY", x509.MarshalPKCS1PrivateKey(key)))
}

func TestEncryptionPassesThroughAndMayBeRequired(t *testing.T) {
	r, keys := startRegion(t), keyPair(t)
	c := r.raw()
	c.produce("t", "there before")
	r.answer(204, "POST", topics+"t/encryptionRequired", "true")
	c.write(sendOf(0, "plain"))
	refused(t, errors.New(c.sendError(0, pb.Code_NOT_ALLOWED)), "encryptionRequired")
	c.send(pb.Kind_PRODUCER, &pb.OpenProducer{Topic: new("t"), Producer: new(uint64(2)), Request: one, Encrypted: new(false)})
	c.expectTurnedAway(pb.Code_NOT_ALLOWED)

	r.sendAll(r.producer(pulsar.ProducerOptions{
		Topic: "t", CompressionType: pulsar.ZLib, BatchingMaxPublishDelay: time.Hour,
		Encryption: &pulsar.ProducerEncryptionInfo{KeyReader: keys, Keys: []string{"k"}},
	}), []string{"secret", "another"})
	r.expect(r.consumer(pulsar.ConsumerOptions{Topic: "t", Decryption: &pulsar.MessageDecryptionInfo{KeyReader: keys}}), "secret", "another")
	header, body := r.answer(200, "GET", topics+"t/examinemessage", "")
	if strings.Contains(body, "secret") || header.Get("X-Pulsar-Is-Encrypted") != "true" || header.Get("X-Pulsar-Base64-encryption-keys") == "" {
		t.Errorf("got %q with %v", body, header)
	}
}

func TestChunksOfAStoredMessageAreDuplicates(t *testing.T) {
	r := startRegion(t)
	c := r.raw()
	c.produce("t", "p")
	r.answer(204, "POST", topics+"t/deduplicationEnabled", "true")
	r.answer(204, "POST", topics+"t/maxMessageSize", "10")
	chunk := func(sequence uint64, i int32) (stored bool) {
		c.write(sendWith(sequence, "part", &pb.Metadata{Chunks: new(int32(3)), Chunk: &i}))
		return c.receipt(sequence).GetEntry() >= 0
	}
	same(t, []bool{chunk(0, 0), chunk(0, 1), chunk(0, 2), chunk(0, 0), chunk(0, 1), chunk(0, 2), chunk(1, 0)},
		[]bool{true, true, true, false, false, false, true})
	r.unload("t")
	c.expect(pb.Kind_CLOSE_PRODUCER, nil)
	same(t, []int64{c.produce("t", "p").GetLastSequence()}, []int64{0})
	same(t, []bool{chunk(1, 1), chunk(1, 2), chunk(1, 2)}, []bool{true, true, false})
}

func TestBatchWithAbsurdClaimsIsRefused(t *testing.T) {
	r := startRegion(t)
	c := r.raw()
	c.produce("t", "p")
	bomb := &pb.Metadata{BatchSize: new(int32(2))}
	const compression, plainSize = 8 << 3, 9 << 3
	bomb.ProtoReflect().SetUnknown(protowire.AppendVarint([]byte{compression, 2, plainSize}, 2<<30))
	c.write(sendWith(0, "tiny", &pb.Metadata{BatchSize: new(int32(1 << 20))}), sendWith(1, "tiny", bomb), sendOf(2, "sound"))
	refused(t, errors.New(c.sendError(0, pb.Code_NOT_ALLOWED)), "1048576 messages")
	refused(t, errors.New(c.sendError(1, pb.Code_NOT_ALLOWED)), "inflate")
	c.receipt(2)
	same(t, r.stored("t"), []string{"sound"})
}
