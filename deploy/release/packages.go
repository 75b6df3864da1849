package main

import (
	"archive/tar"
	"bytes"
	"cmp"
	"compress/gzip"
	"crypto/md5"
	"fmt"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"time"
)

// archive packs files below one folder. It records no owner, and one time for all.
func archive(folder string, files []file, modified time.Time) ([]byte, error) {
	var packed bytes.Buffer
	compressor := gzip.NewWriter(&packed)
	w := tar.NewWriter(compressor)
	for _, f := range slices.SortedFunc(slices.Values(files), func(a, b file) int { return cmp.Compare(a.name, b.name) }) {
		if err := w.WriteHeader(&tar.Header{Name: path.Join(folder, f.name), Mode: int64(f.mode), Size: int64(len(f.data)), ModTime: modified}); err != nil {
			return nil, err
		}
		if _, err := w.Write(f.data); err != nil {
			return nil, err
		}
	}
	err := cmp.Or(w.Close(), compressor.Close())
	return packed.Bytes(), err
}

// debianFiles says where each file of deploy/debian goes.
var debianFiles = []struct {
	from, to string
	mode     fs.FileMode
}{
	{"geminga.service", "lib/systemd/system/geminga.service", 0o644},
	{"geminga.yaml", "etc/geminga/geminga.yaml", 0o644},
	{"copyright", "usr/share/doc/geminga/copyright", 0o644},
	{"conffiles", "DEBIAN/conffiles", 0o644},
	{"postinst", "DEBIAN/postinst", 0o755},
	{"prerm", "DEBIAN/prerm", 0o755},
	{"postrm", "DEBIAN/postrm", 0o755},
}

func (s source) debianPackage(scratch, arch string, binary []byte, manual []file) (deb file, err error) {
	files := []file{{"usr/bin/geminga", 0o755, binary}}
	for _, f := range manual {
		files = append(files, file{"usr/share/doc/geminga/" + f.name, f.mode, f.data})
	}
	for _, f := range debianFiles {
		data, err := os.ReadFile(filepath.Join(s.root, "deploy/debian", f.from))
		if err != nil {
			return deb, err
		}
		files = append(files, file{f.to, f.mode, data})
	}
	var sums []byte
	size := 0
	for _, f := range files {
		if !strings.HasPrefix(f.name, "DEBIAN/") {
			sums, size = fmt.Appendf(sums, "%x  %s\n", md5.Sum(f.data), f.name), size+len(f.data)
		}
	}
	control, err := os.ReadFile(filepath.Join(s.root, "deploy/debian/control"))
	if err != nil {
		return deb, err
	}
	control = fmt.Appendf(control, "Version: %s\nArchitecture: %s\nInstalled-Size: %d\n", s.version, arch, size>>10)
	files = append(files, file{"DEBIAN/control", 0o644, control}, file{"DEBIAN/md5sums", 0o644, sums})

	deb = file{name: fmt.Sprintf("geminga_%s_%s.deb", s.version, arch), mode: 0o644}
	tree, path := filepath.Join(scratch, "package"), filepath.Join(scratch, deb.name)
	if err := writeTree(tree, files); err != nil {
		return deb, err
	}
	if _, err := s.output([]string{fmt.Sprint("SOURCE_DATE_EPOCH=", s.time.Unix())},
		"dpkg-deb", "--build", "--root-owner-group", "-Zgzip", "-z6", tree, path); err != nil {
		return deb, err
	}
	deb.data, err = os.ReadFile(path)
	return deb, err
}

// writeTree sets every mode itself, whatever the umask.
func writeTree(root string, files []file) error {
	for _, f := range files {
		path := filepath.Join(root, f.name)
		if err := cmp.Or(os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, f.data, f.mode), os.Chmod(path, f.mode)); err != nil {
			return err
		}
	}
	return filepath.WalkDir(root, func(path string, entry fs.DirEntry, err error) error {
		if err != nil || !entry.IsDir() {
			return err
		}
		return os.Chmod(path, 0o755)
	})
}
