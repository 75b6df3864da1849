package websocket

import (
	"bytes"
	"io"
	"net"
	"testing"
	"testing/synctest"
)

func TestGatheredWritesArriveInOrderAndBeforeTheClose(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		near, far := net.Pipe()
		conn := gather(near)
		var sent []byte
		go func() {
			defer conn.Close()
			for i, size := range []int{1, 100, maxGathered, 7, 3 * maxGathered, maxGathered - 1, 2, 2} {
				frame := bytes.Repeat([]byte{byte(i)}, size)
				sent = append(sent, frame...)
				if _, err := conn.Write(frame); err != nil {
					t.Error(err)
				}
			}
		}()
		if got, err := io.ReadAll(far); err != nil || !bytes.Equal(got, sent) {
			t.Errorf("%d of %d bytes came as they were sent: %v", len(got), len(sent), err)
		}
	})
}

func TestAPeerThatTakesNothingHoldsUpWritesButNotTheClose(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		near, _ := net.Pipe()
		conn, taken := gather(near), make(chan int)
		go func() {
			total := 0
			for n := 1; n > 0; total += n {
				n, _ = conn.Write(make([]byte, 100))
			}
			taken <- total
		}()
		synctest.Wait()
		_ = conn.Close()
		if total := <-taken; total > 2*maxGathered {
			t.Errorf("it took %d bytes that it could not pass on", total)
		}
	})
}
