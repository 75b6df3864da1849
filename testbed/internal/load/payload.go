package load

import (
	"math/rand/v2"
	"runtime"
	"sync"
)

// MaxSize is the largest payload that can be sent.
const MaxSize = 64 << 20

// noiseSpan is larger than any batch or compression window, so nothing that is stored together repeats.
const noiseSpan = 8 << 20

// payloads cuts messages from a block of random bytes that never changes, so a client may keep them as long as it likes.
type payloads struct {
	noise    []byte
	size, at int
}

var commonNoise = sync.OnceValue(func() []byte { return noise(2 * noiseSpan) })

func noise(size int) []byte {
	block := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{}).Read(block) // never fails
	return block
}

func newPayloads(size int) *payloads {
	if size > noiseSpan {
		return &payloads{noise: noise(noiseSpan + size), size: size}
	}
	return &payloads{noise: commonNoise(), size: size}
}

func (p *payloads) next() []byte {
	// The odd step keeps one pass over the block from cutting it where the last did.
	p.at = (p.at + p.size + 1) % noiseSpan
	return p.noise[p.at : p.at+p.size : p.at+p.size]
}

// Ballast makes the garbage collector run less often until it is released. Clients allocate for each message, and on
// a small heap they would spend much of their time collecting. The bytes are never touched, so they take no memory.
func Ballast() (release func()) {
	ballast := make([]byte, 256<<20)
	return func() { runtime.KeepAlive(ballast) }
}
