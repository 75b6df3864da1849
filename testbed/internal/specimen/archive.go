package specimen

import (
	"archive/tar"
	"bytes"
	"cmp"
	"compress/gzip"
	"encoding/json"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
)

const (
	contentsFile = "contents.json"
	// sizeRecord has a file's true size. Most of a live node's files is zeros at their ends, which are left out.
	sizeRecord = "GEMINGA.size"
)

// Pack returns a .tar.gz of the contents, and of each NODE/data in a deployment's folder.
func Pack(dir string, contents Contents) ([]byte, error) {
	var packed bytes.Buffer
	compressor := gzip.NewWriter(&packed)
	w := tar.NewWriter(compressor)
	add := func(name string, data []byte) error {
		kept := bytes.TrimRight(data, "\x00")
		err := w.WriteHeader(&tar.Header{Name: name, Mode: 0o600, Size: int64(len(kept)), PAXRecords: map[string]string{sizeRecord: strconv.Itoa(len(data))}})
		if err == nil {
			_, err = w.Write(kept)
		}
		return err
	}
	text, err := json.MarshalIndent(contents, "", " ")
	if err := cmp.Or(err, add(contentsFile, text)); err != nil {
		return nil, err
	}
	folders, _ := fs.Glob(os.DirFS(dir), "*/data") // the pattern is well formed
	for _, folder := range folders {
		if err := fs.WalkDir(os.DirFS(dir), folder, func(name string, entry fs.DirEntry, err error) error {
			if err != nil {
				return err
			} else if entry.IsDir() {
				return w.WriteHeader(&tar.Header{Name: name + "/", Typeflag: tar.TypeDir, Mode: 0o700})
			}
			data, err := os.ReadFile(filepath.Join(dir, name))
			if entry.Name() == "ballast" {
				clear(data) // it is noise, of which only the size matters
			}
			return cmp.Or(err, add(name, data))
		}); err != nil {
			return nil, err
		}
	}
	err = cmp.Or(w.Close(), compressor.Close())
	return packed.Bytes(), err
}

// Unpack puts the data folders back into a deployment's folder.
func Unpack(packed []byte, dir string) (contents Contents, err error) {
	inflated, err := gzip.NewReader(bytes.NewReader(packed))
	if err != nil {
		return contents, err
	}
	root, err := os.OpenRoot(dir)
	if err != nil {
		return contents, err
	}
	defer root.Close()
	for r := tar.NewReader(inflated); ; {
		header, err := r.Next()
		switch {
		case errors.Is(err, io.EOF):
			return contents, nil
		case err != nil:
		case header.Name == contentsFile:
			err = json.NewDecoder(r).Decode(&contents)
		case header.Typeflag == tar.TypeDir:
			err = root.MkdirAll(header.Name, 0o700)
		default:
			err = restore(root, header, r)
		}
		if err != nil {
			return contents, err
		}
	}
}

func restore(root *os.Root, header *tar.Header, data io.Reader) error {
	file, err := root.Create(header.Name)
	if err != nil {
		return err
	}
	_, err = io.Copy(file, data)
	size, sizeErr := strconv.ParseInt(header.PAXRecords[sizeRecord], 10, 64)
	return cmp.Or(err, sizeErr, file.Truncate(size), file.Close())
}
