package damage

import (
	"bytes"
	"cmp"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
)

// Payload changes the last byte of a payload wherever a file under dir holds it, and returns how often.
func Payload(dir string, payload []byte) (hit int, err error) {
	err = filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
		if err != nil || !entry.Type().IsRegular() {
			return err
		}
		file, err := os.OpenFile(path, os.O_RDWR, 0)
		if err != nil {
			return err
		}
		count, err := damagePayload(file, payload)
		hit += count
		return cmp.Or(err, file.Close())
	})
	return hit, err
}

func damagePayload(file *os.File, payload []byte) (hit int, err error) {
	last := len(payload) - 1
	buffer := make([]byte, chunkSize+last)
	for base := int64(0); ; base += chunkSize {
		n, err := file.ReadAt(buffer, base)
		if err != nil && !errors.Is(err, io.EOF) {
			return hit, err
		}
		for at := bytes.Index(buffer[:n], payload); at >= 0; at = bytes.Index(buffer[:n], payload) {
			buffer[at+last] ^= 0xff
			if _, err := file.WriteAt(buffer[at+last:at+last+1], base+int64(at+last)); err != nil {
				return hit, err
			}
			hit++
		}
		if n < len(buffer) {
			return hit, nil
		}
	}
}
